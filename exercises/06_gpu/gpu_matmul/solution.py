def gpu_matmul(sch):
    local = sch.cache_write("C", 0, "local")
    i, j, k = sch.get_loops("C")
    i_0, i_1, i_2 = sch.split(i, factors=[None, 8, 4])
    j_0, j_1, j_2 = sch.split(j, factors=[None, 8, 4])
    k_0, k_1 = sch.split(k, factors=[None, 8])
    sch.reorder(i_0, j_0, i_1, j_1, k_0, k_1, i_2, j_2)
    sch.reverse_compute_at(local, j_1)
    sch.bind(i_0, "blockIdx.y")
    sch.bind(j_0, "blockIdx.x")
    sch.bind(sch.fuse(i_1, j_1), "threadIdx.x")

    for operand in (0, 1):
        fetch = sch.cache_read("C", operand, "shared")
        sch.compute_at(fetch, k_0)
        _, helper = sch.split(sch.fuse(*sch.get_loops(fetch)[-2:]), factors=[None, 64])
        sch.bind(helper, "threadIdx.x")
        sch.compute_at(sch.cache_read("C", operand, "local"), k_1)
    sch.decompose_reduction("C", k_0)
