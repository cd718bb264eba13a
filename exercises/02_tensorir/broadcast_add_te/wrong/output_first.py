# The tensors are listed in the wrong order.
# Expected: signature
# Says: order
from tvm import te


def broadcast_add_te(m, n):
    A = te.placeholder((m, n), "float32", name="A")
    B = te.placeholder((n,), "float32", name="B")
    C = te.compute((m, n), lambda i, j: A[i, j] + B[j], name="C")
    return [B, A, C]
