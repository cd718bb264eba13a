# The reads run down a column.
# Expected: requirement
# Says: sectors
def gpu_transpose(sch):
    i, j = sch.get_loops("B")
    i_0, i_1, i_2 = sch.split(i, factors=[None, 4, 8])
    j_0, j_1 = sch.split(j, factors=[None, 32])
    sch.reorder(i_0, j_0, i_2, j_1, i_1)
    sch.bind(i_0, "blockIdx.y")
    sch.bind(j_0, "blockIdx.x")
    sch.bind(i_2, "threadIdx.y")
    sch.bind(j_1, "threadIdx.x")
