def gpu_matmul(sch):
    i, j, k = sch.get_loops("C")
    ...  # TODO: tile, bind, and cache, checking after each
