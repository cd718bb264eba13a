from tvm import te, topi

import mlckit as mk


def fused_dense_operator(m, n, k):
    X = te.placeholder((m, k), "float32", name="X")
    W = te.placeholder((n, k), "float32", name="W")
    Bias = te.placeholder((n,), "float32", name="Bias")
    Out = ...  # TODO: compose the operator here, and schedule it below
    sch = mk.schedule([X, W, Bias, Out])
    return sch
