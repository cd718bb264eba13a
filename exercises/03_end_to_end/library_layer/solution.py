import tvm
from tvm.script import relax as R
from tvm.script import tirx as T


def library_layer(m, n):
    @tvm.script.ir_module
    class Layer:
        @T.prim_func(s_tir=True)
        def relu(X: T.Buffer((m, n)), Y: T.Buffer((m, n))):
            for i, j in T.grid(m, n):
                with T.sblock("Y"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    Y[vi, vj] = T.max(X[vi, vj], T.float32(0))

        @R.function
        def main(x: R.Tensor((m, n), "float32"), w: R.Tensor((n, n), "float32")):
            with R.dataflow():
                y = R.call_dps_packed("numpy.matmul", (x, w), out_ty=R.Tensor((m, n), "float32"))
                z = R.call_tir(Layer.relu, (y,), out_ty=R.Tensor((m, n), "float32"))
                R.output(z)
            return z

    return Layer
