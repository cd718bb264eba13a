def gpu_transpose(sch):
    i, j = sch.get_loops("B")
    ...  # TODO: tile, bind, and fetch each tile into shared memory
