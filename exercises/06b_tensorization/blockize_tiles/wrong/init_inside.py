# The unit cannot zero a tile.
# Expected: requirement
# Says: still zeroes
def blockize_tiles(sch):
    i, j, k = sch.get_loops("C")
    i_0, i_1 = sch.split(i, factors=[None, 4])
    j_0, j_1 = sch.split(j, factors=[None, 8])
    k_0, k_1 = sch.split(k, factors=[None, 2])
    sch.reorder(i_0, j_0, k_0, i_1, j_1, k_1)
    sch.blockize(i_1)
