def row_sum(a, out):
    ...  # TODO: two loops
