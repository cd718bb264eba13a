"""`mk.ops`: ready programs. Each takes sizes, and gives an unscheduled PrimFunc, output last.

`mk.ops.compute` has the same operators over TE tensors, and `mk.recipes` has their schedules.
"""

from tvm import te

from mlckit.ir.program import Program
from mlckit.library.ops import compute, require
from mlckit.library.ops.compute import Padding, Stride, Tensor

__all__ = ["bmm", "bmm_relu", "compute", "conv2d", "cumsum", "matmul", "softmax"]


def matmul(
    m: int, n: int, k: int, *, bias: bool = False, relu: bool = False, dtype: str = "float32"
) -> Program:
    """`A[m, k]`, `B[k, n]`, optionally `Bias[n]`, to `C[m, n]`."""
    m, n, k = require.sizes("matmul", m=m, n=n, k=k)
    inputs = _inputs(dtype, A=(m, k), B=(k, n), Bias=(n,) if bias else None)
    return _program(inputs, compute.matmul(*inputs, relu=relu))


def bmm(
    b: int,
    m: int,
    n: int,
    k: int,
    *,
    bias: bool = False,
    relu: bool = False,
    dtype: str = "float32",
) -> Program:
    """`A[b, m, k]`, `B[b, k, n]`, optionally `Bias[n]`, to `C[b, m, n]`."""
    b, m, n, k = require.sizes("bmm", b=b, m=m, n=n, k=k)
    inputs = _inputs(dtype, A=(b, m, k), B=(b, k, n), Bias=(n,) if bias else None)
    return _program(inputs, compute.bmm(*inputs, relu=relu))


def bmm_relu(b: int, m: int, n: int, k: int, *, dtype: str = "float32") -> Program:
    """`bmm` and then ReLU, as blocks `Y` and `C`."""
    return bmm(b, m, n, k, relu=True, dtype=dtype)


def conv2d(
    n: int,
    ci: int,
    h: int,
    w: int,
    co: int,
    k: int,
    stride: Stride = 1,
    padding: Padding = 0,
    layout: str = "NCHW",
    *,
    bias: bool = False,
    relu: bool = False,
    dtype: str = "float32",
) -> Program:
    """`A[n, ci, h, w]`, `W[co, ci, k, k]`, optionally `Bias[co]`, to `C[n, co, h', w']`.

    With layout "NHWC" they are `A[n, h, w, ci]`, `W[k, k, ci, co]` and `C[n, h', w', co]`.
    """
    n, ci, h, w, co, k = require.sizes("conv2d", n=n, ci=ci, h=h, w=w, co=co, k=k)
    image = (n, ci, h, w) if layout == "NCHW" else (n, h, w, ci)
    weights = (co, ci, k, k) if layout == "NCHW" else (k, k, ci, co)
    inputs = _inputs(dtype, A=image, W=weights, Bias=(co,) if bias else None)
    result = compute.conv2d(*inputs, stride=stride, padding=padding, layout=layout, relu=relu)
    return _program(inputs, result)


def softmax(*shape: int, axis: int = -1, dtype: str = "float32") -> Program:
    """`A[*shape]` to `C[*shape]`, whose every line along `axis` sums to 1."""
    (a,) = _inputs(dtype, A=require.shape("softmax", shape))
    return _program([a], compute.softmax(a, axis=axis))


def cumsum(*shape: int, axis: int = -1, dtype: str = "float32") -> Program:
    """`A[*shape]` to its running sums along `axis`, `C[*shape]`."""
    (a,) = _inputs(dtype, A=require.shape("cumsum", shape))
    return _program([a], compute.cumsum(a, axis=axis))


def _inputs(dtype: str, **shapes: tuple[int, ...] | None) -> list[Tensor]:
    dtype = require.dtype(dtype)
    return [te.placeholder(shape, dtype, name=name) for name, shape in shapes.items() if shape]


def _program(inputs: list[Tensor], result: Tensor) -> Program:
    return te.create_prim_func([*inputs, result])
