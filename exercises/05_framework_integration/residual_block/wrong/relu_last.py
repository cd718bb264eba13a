# The ReLU comes after the sum.
# Expected: wrong-result
from tvm import relax, topi


def residual_block(m, n):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((m, n), "float32"))
    w = relax.Var("w", relax.TensorType((n, n), "float32"))
    with builder.function("main", [x, w]):
        with builder.dataflow():
            y = builder.emit_te(topi.matmul, x, w)
            y = builder.emit_te(topi.add, x, y)
            y = builder.emit_te(topi.nn.relu, y)
            result = builder.emit_output(y)
        builder.emit_func_output(result)
    return builder.get()
