# All the work goes to one block.
# Expected: requirement
# Says: the grid has 1
def gpu_vector_add(sch):
    (i,) = sch.get_loops("C")
    block, thread = sch.split(i, factors=[None, 128])
    sch.reorder(thread, block)
    sch.bind(thread, "threadIdx.x")
