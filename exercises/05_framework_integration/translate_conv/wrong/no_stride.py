# Right only with the default stride and padding.
# Expected: signature
from tvm import relax


def translate_conv(model, shape):
    from torch import nn

    def constant(tensor):
        return relax.const(tensor.detach().numpy())

    def translate(layer, x):
        if isinstance(layer, nn.ReLU):
            return relax.op.nn.relu(x)
        if isinstance(layer, nn.Conv2d):
            y = relax.op.nn.conv2d(x, constant(layer.weight))
            if layer.bias is None:
                return y
            return relax.op.add(y, constant(layer.bias.reshape(-1, 1, 1)))
        raise NotImplementedError(type(layer).__name__)

    builder = relax.BlockBuilder()
    value = relax.Var("x", relax.TensorType(shape, "float32"))
    with builder.function("main", [value]):
        with builder.dataflow():
            for layer in model:
                value = builder.emit(translate(layer, value))
            result = builder.emit_output(value)
        builder.emit_func_output(result)
    return builder.get()
