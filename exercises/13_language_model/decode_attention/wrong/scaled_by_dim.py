# The scores are divided by dim, and not by its root.
# Expected: wrong-result
from tvm import te


def decode_attention(heads, kv_heads, dim):
    n = te.var("n")
    Q = te.placeholder((1, heads, dim), "float32", name="Q")
    K = te.placeholder((n, kv_heads, dim), "float32", name="K")
    V = te.placeholder((n, kv_heads, dim), "float32", name="V")
    sharing = heads // kv_heads
    d = te.reduce_axis((0, dim), name="d")
    a, b, c = (te.reduce_axis((0, n), name="j") for _ in range(3))
    dots = te.compute(
        (heads, n), lambda h, j: te.sum(Q[0, h, d] * K[j, h // sharing, d], axis=d), name="dots"
    )
    top = te.compute((heads,), lambda h: te.max(dots[h, a], axis=a), name="top")
    E = te.compute((heads, n), lambda h, j: te.exp((dots[h, j] - top[h]) / dim), name="E")
    total = te.compute((heads,), lambda h: te.sum(E[h, b], axis=b), name="total")
    mixed = te.compute(
        (heads, dim), lambda h, i: te.sum(E[h, c] * V[c, h // sharing, i], axis=c), name="mixed"
    )
    O = te.compute((1, heads, dim), lambda t, h, i: mixed[h, i] / total[h], name="O")
    return [Q, K, V, O]
