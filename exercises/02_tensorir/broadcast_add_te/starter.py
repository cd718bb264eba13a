from tvm import te


def broadcast_add_te(m, n):
    A = te.placeholder((m, n), "float32", name="A")
    B = te.placeholder((n,), "float32", name="B")
    C = ...  # TODO: te.compute
    return [A, B, C]
