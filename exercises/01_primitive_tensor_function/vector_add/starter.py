from tvm.script import tirx as T


def vector_add(n):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((n,), "float32"), B: T.Buffer((n,), "float32"), C: T.Buffer((n,), "float32")
    ): ...  # TODO: a loop, a block, and a statement

    return main
