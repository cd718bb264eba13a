from tvm import te


def bmm_relu_te(b, m, n, k):
    A = te.placeholder((b, m, k), "float32", name="A")
    B = te.placeholder((b, k, n), "float32", name="B")
    C = ...  # TODO: one stage for the product, and one for the ReLU
    return [A, B, C]
