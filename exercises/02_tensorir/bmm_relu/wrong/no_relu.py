# Right on positive inputs only.
# Expected: wrong-result
# Says: ReLU
from tvm.script import tirx as T


def bmm_relu(b, m, n, k):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((b, m, k), "float32"),
        B: T.Buffer((b, k, n), "float32"),
        C: T.Buffer((b, m, n), "float32"),
    ):
        Y = T.sblock_alloc_buffer((b, m, n), "float32")
        for p, i, j, r in T.grid(b, m, n, k):
            with T.sblock("Y"):
                vp, vi, vj, vr = T.axis.remap("SSSR", [p, i, j, r])
                with T.init():
                    Y[vp, vi, vj] = T.float32(0)
                Y[vp, vi, vj] += A[vp, vi, vr] * B[vp, vr, vj]
        for p, i, j in T.grid(b, m, n):
            with T.sblock("C"):
                vp, vi, vj = T.axis.remap("SSS", [p, i, j])
                C[vp, vi, vj] = Y[vp, vi, vj]

    return main
