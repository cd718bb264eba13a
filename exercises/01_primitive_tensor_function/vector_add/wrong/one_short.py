# The last element is left out.
# Expected: unwritten-output
from tvm.script import tirx as T


def vector_add(n):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((n,), "float32"), B: T.Buffer((n,), "float32"), C: T.Buffer((n,), "float32")
    ):
        for i in range(n - 1):
            with T.sblock("C"):
                vi = T.axis.spatial(n, i)
                C[vi] = A[vi] + B[vi]

    return main
