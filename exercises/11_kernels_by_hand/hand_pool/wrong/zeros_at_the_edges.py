# A missing neighbour counts as 0, which beats negative values.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_pool(n):
    @T.prim_func
    def main(X: T.Buffer((n,), "float32"), Y: T.Buffer((n,), "float32")):
        T.device_entry()
        _block = T.cta_id([1])
        t = T.thread_id([n])
        S = T.alloc_shared((n,))
        S[t] = X[t]
        T.cuda.cta_sync()
        left = T.if_then_else(t > 0, S[t - 1], T.float32(0))
        right = T.if_then_else(t < n - 1, S[t + 1], T.float32(0))
        Y[t] = T.max(S[t], T.max(left, right))

    return main
