# Each difference has the wrong sign.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_guard(n):
    @T.prim_func
    def main(X: T.Buffer((n,), "float32"), Y: T.Buffer((n - 1,), "float32")):
        T.device_entry()
        _block = T.cta_id([1])
        t = T.thread_id([128])
        if t < n - 1:
            Y[t] = X[t] - X[t + 1]

    return main
