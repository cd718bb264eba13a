# Plain TVM gives wrong values, with no message.
# Cause: No loop over input channels; the batch index is used as the channel. Invisible when N =
#   CI = 1.
# Expected: wrong-result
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
        for n, p, d in T.grid(2, 4, 3):
            with T.sblock("conv"):
                vn, vp, vd = T.axis.remap("SSR", [n, p, d])
                with T.init():
                    O[vn, vp] = T.float32(0)
                O[vn, vp] = O[vn, vp] + X[vn, vn, vp + vd] * W[vn, vd]


def reference(x, w):
    return np.einsum("nqpd,qd->np", np.lib.stride_tricks.sliding_window_view(x, 3, axis=2), w)
