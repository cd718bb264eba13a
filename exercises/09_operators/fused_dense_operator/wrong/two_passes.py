# ReLU waits for the whole product.
# Expected: requirement
# Says: More than one row
from tvm import te, topi

import mlckit as mk


def fused_dense_operator(m, n, k):
    X = te.placeholder((m, k), "float32", name="X")
    W = te.placeholder((n, k), "float32", name="W")
    Bias = te.placeholder((n,), "float32", name="Bias")
    Out = topi.nn.relu(topi.add(topi.nn.dense(X, W), Bias))
    sch = mk.schedule([X, W, Bias, Out])
    sch.compute_inline("T_add")
    row = sch.get_loops("T_matmul_NT")[0]
    sch.parallel(row)
    return sch
