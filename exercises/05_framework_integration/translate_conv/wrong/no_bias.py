# The bias is left out.
# Expected: wrong-result
from tvm import relax


def translate_conv(model, shape):
    from torch import nn

    def constant(tensor):
        return relax.const(tensor.detach().numpy())

    def translate(layer, x):
        if isinstance(layer, nn.ReLU):
            return relax.op.nn.relu(x)
        if isinstance(layer, nn.Conv2d):
            y = relax.op.nn.conv2d(x, constant(layer.weight), layer.stride, layer.padding)
            return y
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
