# One step is missing.
# Expected: requirement
# Says: not parallel yet
def vector_add_schedule(sch):
    (i,) = sch.get_loops("C")
    outer, inner = sch.split(i, factors=[None, 16])
    sch.vectorize(inner)
