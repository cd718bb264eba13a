# 256 blocks of one thread.
# Expected: requirement
# Says: fewer than 32
from tvm.script import tirx as T

import mlckit as mk


def per_thread_scan(rows, columns):
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((rows, columns), "float32"), Out: T.Buffer((columns,), "float32")):
        S = T.sblock_alloc_buffer((rows, columns), "float32")
        for c in range(columns):
            with T.sblock("scan"):
                vc = T.axis.spatial(columns, c)
                T.reads(X[0:rows, vc])
                T.writes(S[0:rows, vc])
                S[0, vc] = X[0, vc]
                for t in range(1, rows):
                    S[t, vc] = S[t - 1, vc] + X[t, vc]
        for c in range(columns):
            with T.sblock("Out"):
                vc = T.axis.spatial(columns, c)
                Out[vc] = 17 * S[rows - 1, vc]

    sch = mk.schedule(main)
    block, thread = sch.split(sch.get_loops("scan")[0], factors=[None, 1])
    sch.reverse_compute_at("Out", thread)
    sch.set_scope("scan", 0, "local")
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    return sch
