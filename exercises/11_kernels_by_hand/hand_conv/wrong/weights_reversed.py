# The weights run backwards.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_conv(n, k):
    @T.prim_func
    def main(
        X: T.Buffer((n + k - 1,), "float32"),
        W: T.Buffer((k,), "float32"),
        Y: T.Buffer((n,), "float32"),
    ):
        T.device_entry()
        b = T.cta_id([n // 64])
        t = T.thread_id([64])
        Part = T.alloc_shared((64 + k - 1,))
        Weights = T.alloc_shared((k,))
        i = b * 64 + t
        Part[t] = X[i]
        if t < k - 1:
            Part[64 + t] = X[i + 64]
        if t < k:
            Weights[t] = W[t]
        T.cuda.cta_sync()
        total = T.float32(0)
        for j in range(k):
            total += Part[t + j] * Weights[k - 1 - j]
        Y[i] = total

    return main
