from tvm.script import tirx as T


def broadcast_add(m, n):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((m, n), "float32"), B: T.Buffer((n,), "float32"), C: T.Buffer((m, n), "float32")
    ): ...  # TODO: two loops and a block

    return main
