# Plain TVM gives right values, with no message.
# Cause: The axis is declared with extent 1 but bound to a loop of 4.
# Expected: axis-extent
import tvm
from tvm.script import tirx as T


@tvm.script.ir_module
class Module:
    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((4, 4), "float32"), V: T.Buffer((4,), "float32"), O: T.Buffer((4, 4), "float32")
    ):
        for r, c in T.grid(4, 4):
            with T.sblock("out"):
                vr = T.axis.spatial(1, r)
                vc = T.axis.spatial(4, c)
                O[vr, vc] = X[vr, vc] + V[vc]


def reference(x, v):
    return x + v
