def fused_matmul_reshape(sch):
    tile = sch.get(sch.get_loops("Tiles")[2]).extent.value
    i, j = sch.get_loops("C")
    ...  # TODO: tile C, move Tiles in, and bind
