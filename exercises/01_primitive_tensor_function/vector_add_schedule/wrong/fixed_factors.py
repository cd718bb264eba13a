# 64 × 16 covers only the first length.
# Expected: error
def vector_add_schedule(sch):
    (i,) = sch.get_loops("C")
    outer, inner = sch.split(i, factors=[64, 16])
    sch.vectorize(inner)
    sch.parallel(outer)
