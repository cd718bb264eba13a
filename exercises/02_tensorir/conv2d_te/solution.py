from tvm import te


def conv2d_te(n, ci, h, w, co, k):
    A = te.placeholder((n, ci, h, w), "float32", name="A")
    W = te.placeholder((co, ci, k, k), "float32", name="W")
    q = te.reduce_axis((0, ci), name="q")
    dy = te.reduce_axis((0, k), name="dy")
    dx = te.reduce_axis((0, k), name="dx")
    C = te.compute(
        (n, co, h - k + 1, w - k + 1),
        lambda b, o, y, x: te.sum(A[b, q, y + dy, x + dx] * W[o, q, dy, dx], axis=[q, dy, dx]),
        name="C",
    )
    return [A, W, C]
