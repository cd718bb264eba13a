def loop_matvec(a, x, out):
    m, n = a.shape
    ...  # TODO: fill out[0] to out[m - 1]
