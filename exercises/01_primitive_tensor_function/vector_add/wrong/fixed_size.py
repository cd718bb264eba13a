# The loop is right for one size only.
# Expected: out-of-bounds
from tvm.script import tirx as T


def vector_add(n):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((n,), "float32"), B: T.Buffer((n,), "float32"), C: T.Buffer((n,), "float32")
    ):
        for i in range(16):
            with T.sblock("C"):
                vi = T.axis.spatial(16, i)
                C[vi] = A[vi] + B[vi]

    return main
