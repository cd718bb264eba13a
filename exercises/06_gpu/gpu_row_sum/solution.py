def gpu_row_sum(sch):
    i, k = sch.get_loops("S")
    _, lane = sch.split(k, factors=[None, 32])
    sch.bind(i, "blockIdx.x")
    sch.bind(lane, "threadIdx.x")
