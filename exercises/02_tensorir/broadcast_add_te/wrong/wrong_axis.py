# B is indexed by the row.
# Expected: out-of-bounds
# Says: B
from tvm import te


def broadcast_add_te(m, n):
    A = te.placeholder((m, n), "float32", name="A")
    B = te.placeholder((n,), "float32", name="B")
    C = te.compute((m, n), lambda i, j: A[i, j] + B[i], name="C")
    return [A, B, C]
