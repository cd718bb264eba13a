def blockize_tiles(sch):
    i, j, k = sch.get_loops("C")
    ...  # TODO: tile, blockize, and split the init off
