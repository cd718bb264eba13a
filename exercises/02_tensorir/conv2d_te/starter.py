from tvm import te


def conv2d_te(n, ci, h, w, co, k):
    A = te.placeholder((n, ci, h, w), "float32", name="A")
    W = te.placeholder((co, ci, k, k), "float32", name="W")
    C = ...  # TODO: three reduce axes, and te.compute
    return [A, W, C]
