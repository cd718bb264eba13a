def gpu_row_sum(sch):
    i, k = sch.get_loops("S")
    ...  # TODO: a block for each row
