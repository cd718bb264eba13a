# The maximum starts at 0, so every power of a very low row is 0.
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
        largest = T.cuda.cta_max(T.max(x, T.float32(0)), n // 32, S.ptr_to([0]))
        power = T.exp(x - largest)
        T.cuda.cta_sync()
        total = T.cuda.cta_sum(power, n // 32, S.ptr_to([0]))
        Y[i, t] = power / total

    return main
