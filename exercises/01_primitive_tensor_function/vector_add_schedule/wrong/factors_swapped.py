# The outer loop gets the 16.
# Expected: requirement
# Says: should have 16
def vector_add_schedule(sch):
    (i,) = sch.get_loops("C")
    outer, inner = sch.split(i, factors=[16, None])
    sch.vectorize(inner)
    sch.parallel(outer)
