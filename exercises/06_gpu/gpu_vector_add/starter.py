def gpu_vector_add(sch):
    (i,) = sch.get_loops("C")
    ...  # TODO: split, and bind
