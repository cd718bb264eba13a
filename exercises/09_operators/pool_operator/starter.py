from tvm import te


def pool_operator(n, c, h, w, size):
    A = te.placeholder((n, c, h, w), "float32", name="A")
    P = ...  # TODO: refuse what does not fit, then sum each square and divide
    return [A, P]
