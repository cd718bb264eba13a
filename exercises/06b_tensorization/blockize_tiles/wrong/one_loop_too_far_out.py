# The block takes in the whole sum.
# Expected: requirement
# Says: should cover 4 × 8 × 2
def blockize_tiles(sch):
    i, j, k = sch.get_loops("C")
    i_0, i_1 = sch.split(i, factors=[None, 4])
    j_0, j_1 = sch.split(j, factors=[None, 8])
    k_0, k_1 = sch.split(k, factors=[None, 2])
    sch.reorder(i_0, j_0, k_0, i_1, j_1, k_1)
    sch.decompose_reduction("C", k_0)
    sch.blockize(k_0)
