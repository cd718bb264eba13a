# Shared memory does not outlive a kernel.
# Expected: thread-binding
# Says: two kernels
def fused_matmul_reshape(sch):
    tile = sch.get(sch.get_loops("Tiles")[2]).extent.value
    i, j = sch.get_loops("C")
    i_0, i_1 = sch.split(i, factors=[None, tile])
    j_0, j_1 = sch.split(j, factors=[None, tile])
    sch.reorder(i_0, j_0, i_1, j_1)
    sch.set_scope("Tiles", 0, "shared")

    sch.bind(i_0, "blockIdx.y")
    sch.bind(j_0, "blockIdx.x")
    for row, column in ((i_1, j_1), sch.get_loops("Tiles")[-3:-1]):
        sch.bind(row, "threadIdx.y")
        sch.bind(column, "threadIdx.x")
