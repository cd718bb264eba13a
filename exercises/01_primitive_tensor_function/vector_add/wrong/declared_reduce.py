# The values may be right, but vi is no reduction.
# Expected: axis-kind
from tvm.script import tirx as T


def vector_add(n):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((n,), "float32"), B: T.Buffer((n,), "float32"), C: T.Buffer((n,), "float32")
    ):
        for i in range(n):
            with T.sblock("C"):
                vi = T.axis.reduce(n, i)
                C[vi] = A[vi] + B[vi]

    return main
