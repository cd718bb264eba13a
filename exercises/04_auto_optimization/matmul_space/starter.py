from tvm import te

import mlckit as mk


def matmul_space(m, n, k, seed):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    Y = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="Y")
    C = te.compute((m, n), lambda i, j: te.max(Y[i, j], 0), name="C")
    sch = mk.schedule([A, B, C], seed=seed)
    i, j, k = sch.get_loops("Y")
    ...  # TODO: sample, and schedule with what was drawn
    return sch
