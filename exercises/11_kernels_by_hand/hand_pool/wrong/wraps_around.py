# The two ends are not neighbours.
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
        Y[t] = T.max(S[t], T.max(S[(t + n - 1) % n], S[(t + 1) % n]))

    return main
