# The loops are tiled, but TVM still sees one multiply-add at a time.
# Expected: requirement
# Says: No block holds a tile
def blockize_tiles(sch):
    i, j, k = sch.get_loops("C")
    i_0, i_1 = sch.split(i, factors=[None, 4])
    j_0, j_1 = sch.split(j, factors=[None, 8])
    k_0, k_1 = sch.split(k, factors=[None, 2])
    sch.reorder(i_0, j_0, k_0, i_1, j_1, k_1)
    sch.decompose_reduction("C", k_0)
