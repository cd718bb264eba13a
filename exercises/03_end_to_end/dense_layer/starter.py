import tvm
from tvm.script import relax as R
from tvm.script import tirx as T


def dense_layer(m, k, n):
    @tvm.script.ir_module
    class Layer:
        @T.prim_func(s_tir=True)
        def linear(
            X: T.Buffer((m, k)), W: T.Buffer((k, n)), B: T.Buffer((n,)), Y: T.Buffer((m, n))
        ):
            for i, j, r in T.grid(m, n, k):
                with T.sblock("Y"):
                    vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                    with T.init():
                        Y[vi, vj] = B[vj]
                    Y[vi, vj] += X[vi, vr] * W[vr, vj]

        @T.prim_func(s_tir=True)
        def relu(X: T.Buffer((m, n)), Y: T.Buffer((m, n))):
            for i, j in T.grid(m, n):
                with T.sblock("Y"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    Y[vi, vj] = T.max(X[vi, vj], T.float32(0))

        @R.function
        def main(
            x: R.Tensor((m, k), "float32"),
            w: R.Tensor((k, n), "float32"),
            b: R.Tensor((n,), "float32"),
        ):
            return x  # TODO: a dataflow block with two calls

    return Layer
