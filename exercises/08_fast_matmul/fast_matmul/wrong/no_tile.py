# Each sum is loaded and stored at every step of k.
# Expected: requirement
# Says: no tile
from tvm import te

import mlckit as mk


def fast_matmul(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")
    sch = mk.schedule([A, B, C])
    i, j, step = sch.get_loops("C")
    sch.reorder(step, j)
    sch.parallel(i)
    sch.vectorize(j)
    return sch
