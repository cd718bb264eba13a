from tvm import relax, topi


def residual_block(m, n):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((m, n), "float32"))
    w = relax.Var("w", relax.TensorType((n, n), "float32"))
    with builder.function("main", [x, w]):
        with builder.dataflow():
            y = x  # TODO: three calls to builder.emit_te
            result = builder.emit_output(y)
        builder.emit_func_output(result)
    return builder.get()
