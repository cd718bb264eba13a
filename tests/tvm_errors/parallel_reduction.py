# Plain TVM raises ScheduleError about SBlock#0 and its block iters.
# Cause: A reduction loop cannot be parallel.
import numpy as np
import tvm
from tvm.script import tirx as T


@tvm.script.ir_module
class Module:
    @T.prim_func(s_tir=True)
    def main(
        X: T.Buffer((16, 16), "float32"),
        W: T.Buffer((16, 16), "float32"),
        O: T.Buffer((16, 16), "float32"),
    ):
        P = T.sblock_alloc_buffer((16, 16), "float32")
        for r, c, t in T.grid(16, 16, 16):
            with T.sblock("prod"):
                vr, vc, vt = T.axis.remap("SSR", [r, c, t])
                with T.init():
                    P[vr, vc] = T.float32(0)
                P[vr, vc] = P[vr, vc] + X[vr, vt] * W[vt, vc]
        for r, c in T.grid(16, 16):
            with T.sblock("act"):
                vr, vc = T.axis.remap("SS", [r, c])
                O[vr, vc] = T.max(P[vr, vc], T.float32(0))


def schedule(sch):
    p, a = sch.get_sblock("prod"), sch.get_sblock("act")
    r, c, t = sch.get_loops(p)
    sch.parallel(t)


def reference(x, w):
    return np.maximum(x @ w, 0)
