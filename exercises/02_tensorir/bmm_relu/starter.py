from tvm.script import tirx as T


def bmm_relu(b, m, n, k):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((b, m, k), "float32"),
        B: T.Buffer((b, k, n), "float32"),
        C: T.Buffer((b, m, n), "float32"),
    ): ...  # TODO: a scratch buffer, a block for the product, and a block for the ReLU

    return main
