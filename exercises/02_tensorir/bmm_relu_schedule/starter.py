def bmm_relu_schedule(sch):
    n, i, j, k = sch.get_loops("Y")
    ...  # TODO: one primitive at a time, checking as you go
