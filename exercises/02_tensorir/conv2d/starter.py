from tvm.script import tirx as T


def conv2d(n, ci, h, w, co, k):
    out_h, out_w = h - k + 1, w - k + 1

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((n, ci, h, w), "float32"),
        W: T.Buffer((co, ci, k, k), "float32"),
        C: T.Buffer((n, co, out_h, out_w), "float32"),
    ): ...  # TODO: the loops, and a block with an init

    return main
