# The last two halves are never added.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_dot(n):
    steps = n.bit_length() - 1  # n is 2 ** steps

    @T.prim_func
    def main(
        A: T.Buffer((n,), "float32"), B: T.Buffer((n,), "float32"), Out: T.Buffer((1,), "float32")
    ):
        T.device_entry()
        _block = T.cta_id([1])
        t = T.thread_id([n])
        S = T.alloc_shared((n,))
        S[t] = A[t] * B[t]
        T.cuda.cta_sync()
        for step in range(steps - 1):
            half = n >> (step + 1)
            if t < half:
                S[t] = S[t] + S[t + half]
            T.cuda.cta_sync()
        if t == 0:
            Out[0] = S[0]

    return main
