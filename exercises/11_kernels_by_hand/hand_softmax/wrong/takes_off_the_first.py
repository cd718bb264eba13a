# The first value is taken off, which may be far below the largest.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_softmax(m, n):
    @T.prim_func
    def main(X: T.Buffer((m, n), "float32"), Y: T.Buffer((m, n), "float32")):
        T.device_entry()
        i = T.cta_id([m])
        t = T.thread_id([n])
        S = T.alloc_shared((n // 32,))
        x = X[i, t]
        largest = X[i, 0]
        power = T.exp(x - largest)
        T.cuda.cta_sync()
        total = T.cuda.cta_sum(power, n // 32, S.ptr_to([0]))
        Y[i, t] = power / total

    return main
