# The filter is read with its rows and columns swapped.
# Expected: wrong-result
from tvm.script import tirx as T


def conv2d(n, ci, h, w, co, k):
    out_h, out_w = h - k + 1, w - k + 1

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((n, ci, h, w), "float32"),
        W: T.Buffer((co, ci, k, k), "float32"),
        C: T.Buffer((n, co, out_h, out_w), "float32"),
    ):
        for b, o, y, x, q, dy, dx in T.grid(n, co, out_h, out_w, ci, k, k):
            with T.sblock("C"):
                vb, vo, vy, vx, vq, vdy, vdx = T.axis.remap("SSSSRRR", [b, o, y, x, q, dy, dx])
                with T.init():
                    C[vb, vo, vy, vx] = T.float32(0)
                C[vb, vo, vy, vx] += A[vb, vq, vy + vdy, vx + vdx] * W[vo, vq, vdx, vdy]

    return main
