# Right only when the matrix is square.
# Expected: out-of-bounds
from tvm.script import tirx as T


def broadcast_add(m, n):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((m, n), "float32"), B: T.Buffer((n,), "float32"), C: T.Buffer((m, n), "float32")
    ):
        for i, j in T.grid(n, m):
            with T.sblock("C"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = A[vi, vj] + B[vj]

    return main
