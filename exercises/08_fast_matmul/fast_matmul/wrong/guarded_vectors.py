# It is fast only where 16 divides n.
# Expected: requirement
# Says: guard
from tvm import te

import mlckit as mk


def fast_matmul(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")
    sch = mk.schedule([A, B, C])
    i, j, step = sch.get_loops("C")
    strip, row = sch.split(i, [None, 4])
    panel, column = sch.split(j, [None, 16])
    sch.reorder(panel, strip, step, row, column)
    sch.compute_at(sch.cache_read("C", 1, "global"), panel)
    sch.parallel(panel)
    sch.unroll(row)
    sch.vectorize(column)
    return sch
