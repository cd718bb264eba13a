# Plain TVM raises ImportError.
# Cause: tvm.script.tir is now tvm.script.tirx.
import tvm
from tvm.script import tir as T


@tvm.script.ir_module
class Module:
    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((4, 4), "float32"), V: T.Buffer((4,), "float32"), O: T.Buffer((4, 4), "float32")
    ):
        for r, c in T.grid(4, 4):
            with T.sblock("out"):
                vr, vc = T.axis.remap("SS", [r, c])
                O[vr, vc] = X[vr, vc] + V[vc]


def reference(x, v):
    return x + v
