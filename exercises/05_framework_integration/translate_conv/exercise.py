import numpy as np

from mlckit.grading import Network, Spec


def weights_for(bias):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((4, 2, 3, 3), "float32")
    return (
        {"weight": weight, "bias": rng.standard_normal(4, "float32")}
        if bias
        else {"weight": weight}
    )


def start(stride, padding, bias):
    sizes = {"in_channels": 2, "out_channels": 4, "kernel_size": 3}
    options = {"stride": stride, "padding": padding, "bias": bias}
    return Network((2, 2, 7, 6), [("Conv2d", sizes | options, weights_for(bias)), ("ReLU", {}, {})])


def reference(x, *, case):
    weights, (down, across) = weights_for(case["bias"]), case["stride"]
    x = np.pad(x, [(edge, edge) for edge in (0, 0, *case["padding"])])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    y = np.einsum("bqyxij,oqij->boyx", windows[:, :, ::down, ::across], weights["weight"])
    return np.maximum(y + weights["bias"][:, None, None] if case["bias"] else y, 0)


SPEC = Spec(
    format=1,
    kind="module",
    needs=["torch"],
    order=2,
    title="Translate an operator",
    statement="""
`translate_conv(model, shape)` is a small translator. It is given a PyTorch model and the shape of
its input, and returns a Relax model. It knows `nn.ReLU` already. Teach it `nn.Conv2d`.

Respect the layer's `stride` and `padding`. Its `bias` may be None.

`model, shape = mk.exercise("translate_conv").program` gives you one to try.
""",
    hints=[
        "`relax.op.nn.conv2d(x, weight, strides=..., padding=...)` has no bias. Add that "
        "afterwards.",
        "The result is `[batch, channel, row, column]`, so the bias needs the shape `(-1, 1, 1)`.",
    ],
    cases=[
        {"stride": (1, 1), "padding": (0, 0), "bias": True},
        {"stride": (2, 1), "padding": (0, 1), "bias": True},
        {"stride": (1, 2), "padding": (2, 2), "bias": False},
    ],
    start=start,
    reference=reference,
    value_points=6,
)
