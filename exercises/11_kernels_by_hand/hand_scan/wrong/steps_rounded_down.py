# The gap stops short of a length that is no power of two.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_scan(n):
    steps = n.bit_length() - 1

    @T.prim_func
    def main(X: T.Buffer((n,), "float32"), Y: T.Buffer((n,), "float32")):
        T.device_entry()
        _block = T.cta_id([1])
        t = T.thread_id([n])
        S = T.alloc_shared((n,))
        S[t] = X[t]
        T.cuda.cta_sync()
        for step in range(steps):
            gap = 1 << step
            left = T.float32(0)
            if t >= gap:
                left = S[t - gap]
            T.cuda.cta_sync()
            S[t] = S[t] + left
            T.cuda.cta_sync()
        Y[t] = S[t]

    return main
