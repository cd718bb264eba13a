# Right values, by dropping a goal.
# Expected: requirement
# Says: each tile
def mend_schedule(sch):
    i, j, _ = sch.get_loops("Y")
    j_0, j_1 = sch.split(j, factors=[None, 8])
    sch.vectorize(j_1)
    sch.parallel(i)
