# The factors of j are drawn, and then ignored.
# Expected: requirement
# Says: this seed draws
from tvm import te

import mlckit as mk


def matmul_space(m, n, k, seed):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    Y = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="Y")
    C = te.compute((m, n), lambda i, j: te.max(Y[i, j], 0), name="C")
    sch = mk.schedule([A, B, C], seed=seed)
    i, j, k = sch.get_loops("Y")
    i_0, i_1 = sch.split(i, factors=sch.sample_perfect_tile(i, n=2, max_innermost_factor=4))
    sch.sample_perfect_tile(j, n=2, max_innermost_factor=16)
    j_0, j_1 = sch.split(j, factors=[None, 4])
    sch.reorder(i_0, j_0, k, i_1, j_1)
    sch.reverse_compute_at("C", j_0)
    sch.vectorize(j_1)
    return sch
