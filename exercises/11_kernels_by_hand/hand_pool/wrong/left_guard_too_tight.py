# Thread 1 has a left neighbour too.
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
        best = S[t]
        if t > 1:
            best = T.max(best, S[t - 1])
        if t < n - 1:
            best = T.max(best, S[t + 1])
        Y[t] = best

    return main
