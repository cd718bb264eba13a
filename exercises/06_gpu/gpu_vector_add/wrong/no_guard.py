# The last block runs past the end.
# Expected: axis-extent
def gpu_vector_add(sch):
    (i,) = sch.get_loops("C")
    block, thread = sch.split(i, factors=[None, 128], disable_predication=True)
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
