# Y became a parameter.
# Expected: signature
# Says: 4 parameters
from tvm import te


def bmm_relu_te(b, m, n, k):
    A = te.placeholder((b, m, k), "float32", name="A")
    B = te.placeholder((b, k, n), "float32", name="B")
    r = te.reduce_axis((0, k), name="r")
    Y = te.compute((b, m, n), lambda p, i, j: te.sum(A[p, i, r] * B[p, r, j], axis=r), name="Y")
    C = te.compute((b, m, n), lambda p, i, j: te.max(Y[p, i, j], 0), name="C")
    return [A, B, Y, C]
