import numpy as np

from mlckit.grading import Network, Spec


def weights_for(filters, bias, **_):
    rng = np.random.default_rng(0)
    weights = {"weight": rng.standard_normal((filters, 2, 3, 3), "float32")}
    if bias:
        weights["bias"] = rng.standard_normal(filters, "float32")
    return weights


def start(filters, stride, padding, bias, relu):
    sizes = {"in_channels": 2, "out_channels": filters, "kernel_size": 3}
    options = {"stride": stride, "padding": padding, "bias": bias}
    layers = [("Conv2d", sizes | options, weights_for(filters, bias))]
    if relu:
        layers.append(("ReLU", {}, {}))
    return Network((2, 2, 7, 6), layers)


def reference(x, *, case):
    weights, (down, across) = weights_for(**case), case["stride"]
    x = np.pad(x, [(edge, edge) for edge in (0, 0, *case["padding"])])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    y = np.einsum("bqyxij,oqij->boyx", windows[:, :, ::down, ::across], weights["weight"])
    if case["bias"]:
        y = y + weights["bias"][:, None, None]
    return np.maximum(y, 0) if case["relu"] else y


SPEC = Spec(
    format=1,
    kind="module",
    needs=["torch"],
    order=2,
    title="Translate an operator",
    statement="""
`translate_conv(model, shape)` is a small translator. It is given a PyTorch model and the shape of
its input, and returns a Relax model. It knows `nn.ReLU` already. Teach it `nn.Conv2d`.

Respect the layer's `stride` and `padding`. Its `bias` may be None. TVM's own importers, in
`tvm.relax.frontend`, are not allowed.

`model, shape = mk.exercise("translate_conv").program` gives you one to try.
""",
    hints=[
        "`relax.op.nn.conv2d(x, weight, strides=..., padding=...)` has no bias. Add that "
        "afterwards.",
        "The result is `[batch, channel, row, column]`, so the bias needs the shape `(-1, 1, 1)`.",
    ],
    cases=[
        {"filters": 4, "stride": (1, 1), "padding": (0, 0), "bias": True, "relu": True},
        {"filters": 3, "stride": (2, 1), "padding": (0, 1), "bias": True, "relu": False},
        {"filters": 5, "stride": (1, 2), "padding": (2, 2), "bias": False, "relu": True},
    ],
    start=start,
    reference=reference,
    value_points=6,
    forbids=["tvm.relax.frontend"],
)
