# Only whole groups of 64 are added.
# Expected: wrong-result
from tvm.script import tirx as T


def hand_row_sum(m, n):
    @T.prim_func
    def main(A: T.Buffer((m, n), "float32"), Sums: T.Buffer((m,), "float32")):
        T.device_entry()
        i = T.cta_id([m])
        t = T.thread_id([64])
        S = T.alloc_shared((64,))
        total = T.float32(0)
        for j in range(t, n // 64 * 64, 64):
            total += A[i, j]
        S[t] = total
        T.cuda.cta_sync()
        for step in range(6):
            half = 64 >> (step + 1)
            if t < half:
                S[t] = S[t] + S[t + half]
            T.cuda.cta_sync()
        if t == 0:
            Sums[i] = S[0]

    return main
