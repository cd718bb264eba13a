"""The operators over TE tensors: requirements first, then TOPI's compute. Nothing is scheduled.

These compose, and serve as the computes of an `mk.Strategy`.
"""

from collections.abc import Sequence
from typing import Any

from tvm import get_global_func, te, tirx, topi

from mlckit.library.ops import require
from mlckit.library.ops.scan import running_sum

Tensor = Any  # te.Tensor
Stride = int | Sequence[int]
Padding = int | Sequence[int]  # all round, (height, width), or (top, left, bottom, right)

_LAYOUTS = {"NCHW": "OIHW", "NHWC": "HWIO"}  # the image's layout, and the weights' that suits it


def matmul(a: Tensor, b: Tensor, bias: Tensor = None, *, relu: bool = False) -> Tensor:
    require.shape_of("matmul", a, ["m", "k"])
    require.shape_of("matmul", b, ["k", "n"])
    require.agree("matmul", "k", a, 1, b, 0)
    return _finish("matmul", topi.nn.matmul(a, b), bias, 1, relu)


def bmm(a: Tensor, b: Tensor, bias: Tensor = None, *, relu: bool = False) -> Tensor:
    require.shape_of("bmm", a, ["b", "m", "k"])
    require.shape_of("bmm", b, ["b", "k", "n"])
    require.agree("bmm", "the batch", a, 0, b, 0)
    require.agree("bmm", "k", a, 2, b, 1)
    return _finish("bmm", topi.nn.batch_matmul(a, b, transpose_b=False), bias, 2, relu)


def bmm_relu(a: Tensor, b: Tensor) -> Tensor:
    return bmm(a, b, relu=True)


def conv2d(
    a: Tensor,
    w: Tensor,
    bias: Tensor = None,
    *,
    stride: Stride = 1,
    padding: Padding = 0,
    layout: str = "NCHW",
    relu: bool = False,
) -> Tensor:
    """As in deep learning: the window is not flipped, and the padding is zeros."""
    if layout not in _LAYOUTS:
        raise ValueError(f'conv2d: layout must be "NCHW" or "NHWC", not {layout!r}.')
    order = _LAYOUTS[layout]
    image = dict(zip(layout, require.shape_of("conv2d", a, layout), strict=True))
    window = dict(zip(order, require.shape_of("conv2d", w, order), strict=True))
    channels = f"the input channels (layouts {layout} and {order})"
    require.agree("conv2d", channels, a, layout.index("C"), w, order.index("I"))
    strides = require.spread("conv2d", "stride", stride, 2, least=1)
    top, left, bottom, right = pads = require.spread("conv2d", "padding", padding, 4, least=0)
    height, width = image["H"] + top + bottom, image["W"] + left + right
    if window["H"] > height or window["W"] > width:
        raise ValueError(
            f"conv2d: the {window['H']} × {window['W']} window does not fit in the image, "
            f"which is {height} × {width} with its padding (layout {layout})."
        )
    result = topi.nn.conv2d(a, w, strides, pads, 1, layout, order)
    return _finish("conv2d", result, bias, layout.index("C"), relu)


def softmax(a: Tensor, *, axis: int = -1) -> Tensor:
    if not str(a.dtype).startswith("float"):
        raise ValueError(f"softmax: {a.name} must hold floats, but is {a.dtype}.")
    return _named("C", topi.nn.softmax(a, require.axis("softmax", a, axis)))


def cumsum(a: Tensor, *, axis: int = -1) -> Tensor:
    return running_sum(a, require.axis("cumsum", a, axis))


def _finish(op: str, result: Tensor, bias: Tensor, axis: int, relu: bool) -> Tensor:
    """Block `C` alone, or else `Y` and then one block `C` for the bias along `axis` and ReLU."""
    if bias is None and not relu:
        return _named("C", result)
    y = _named("Y", result)
    if bias is not None:
        require.shape_of(op, bias, ["channels"])
        require.agree(op, "the output channels", y, axis, bias, 0)

    def element(*at: Any) -> Any:
        value = y[at] if bias is None else y[at] + bias[at[axis]]
        return te.max(value, tirx.const(0, y.dtype)) if relu else value

    return te.compute(y.shape, element, name="C")


def _named(name: str, tensor: Tensor) -> Tensor:
    """The same compute under a short name. TOPI's own change with the layout and the release."""
    op = tensor.op
    return get_global_func("te.ComputeOp")(name, op.tag, {}, op.axis, op.body).output(0)
