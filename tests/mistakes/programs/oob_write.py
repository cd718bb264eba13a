# Plain TVM kills the process (SIGSEGV or SIGABRT).
# Cause: The loops cover 64 x 64 but O is 4 x 4: writes land outside the buffer.
# Expected: out-of-bounds
import tvm
from tvm.script import tirx as T


@tvm.script.ir_module
class Module:
    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((4, 4), "float32"), V: T.Buffer((4,), "float32"), O: T.Buffer((4, 4), "float32")
    ):
        for r, c in T.grid(64, 64):
            with T.sblock("out"):
                vr, vc = T.axis.remap("SS", [r, c])
                O[vr, vc] = X[vr % 4, vc % 4] + V[vc % 4]


def reference(x, v):
    return x + v
