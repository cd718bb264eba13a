def gpu_vector_add(sch):
    (i,) = sch.get_loops("C")
    block, thread = sch.split(i, factors=[None, 128])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
