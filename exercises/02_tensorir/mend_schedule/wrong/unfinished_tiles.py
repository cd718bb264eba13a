# C runs after every partial sum.
# Expected: requirement
# Says: before its tile is finished
def mend_schedule(sch):
    i, j, k = sch.get_loops("Y")
    j_0, j_1 = sch.split(j, factors=[None, 8])
    sch.reorder(k, j_0, j_1)
    sch.vectorize(j_1)
    sch.reverse_compute_at("C", j_0)
    sch.parallel(i)
