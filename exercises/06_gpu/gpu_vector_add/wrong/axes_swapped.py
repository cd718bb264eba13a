# 128 blocks, of a few threads each.
# Expected: requirement
# Says: 128
def gpu_vector_add(sch):
    (i,) = sch.get_loops("C")
    block, thread = sch.split(i, factors=[128, None])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
