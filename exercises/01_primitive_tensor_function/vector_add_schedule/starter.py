def vector_add_schedule(sch):
    (i,) = sch.get_loops("C")
    ...  # TODO: split, vectorize, parallel
