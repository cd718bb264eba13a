# The sum is divided by the side, and not by the area.
# Expected: wrong-result
from tvm import te


def pool_operator(n, c, h, w, size):
    if size < 1 or h % size or w % size:
        raise ValueError(f"Squares of side {size} cannot cover an image of {h} × {w}.")
    A = te.placeholder((n, c, h, w), "float32", name="A")
    dy = te.reduce_axis((0, size), name="dy")
    dx = te.reduce_axis((0, size), name="dx")
    shape = (n, c, h // size, w // size)
    S = te.compute(
        shape,
        lambda b, q, y, x: te.sum(A[b, q, y * size + dy, x * size + dx], axis=[dy, dx]),
        name="S",
    )
    P = te.compute(shape, lambda b, q, y, x: S[b, q, y, x] / size, name="P")
    return [A, P]
