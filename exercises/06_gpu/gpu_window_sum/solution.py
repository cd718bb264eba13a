def gpu_window_sum(sch):
    i, _ = sch.get_loops("S")
    block, thread = sch.split(i, factors=[None, 128])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.reverse_compute_at(sch.cache_write("S", 0, "local"), thread)

    fetch = sch.cache_read("S", 0, "shared")
    sch.compute_at(fetch, thread)
    _, helper = sch.split(sch.get_loops(fetch)[-1], factors=[None, 128])
    sch.bind(helper, "threadIdx.x")
