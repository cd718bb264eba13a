# Plain TVM gives wrong values, with no message.
# Cause: vq does not index O, so it is a reduction axis; marked spatial, T.init reruns per
#   channel and only the last channel survives. Invisible with one channel.
# Expected: axis-kind
import numpy as np
import tvm
from tvm.script import tirx as T


@tvm.script.ir_module
class Module:
    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((2, 3, 6), "float32"),
        W: T.Buffer((3, 3), "float32"),
        O: T.Buffer((2, 4), "float32"),
    ):
        for n, p, q, d in T.grid(2, 4, 3, 3):
            with T.sblock("conv"):
                vn, vp, vq, vd = T.axis.remap("SSSR", [n, p, q, d])
                with T.init():
                    O[vn, vp] = T.float32(0)
                O[vn, vp] = O[vn, vp] + X[vn, vq, vp + vd] * W[vq, vd]


def reference(x, w):
    return np.einsum("nqpd,qd->np", np.lib.stride_tricks.sliding_window_view(x, 3, axis=2), w)
