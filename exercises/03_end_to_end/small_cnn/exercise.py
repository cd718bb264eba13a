import numpy as np

from mlckit.grading import Requirement, Spec


def reference(x, filters, bias, weights):
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    y = np.maximum(np.einsum("bqyxij,oqij->boyx", windows, filters) + bias[:, None, None], 0)
    n, c, h, w = y.shape
    pooled = y.reshape(n, c, h // 2, 2, w // 2, 2).max(axis=(3, 5))
    return pooled.reshape(n, -1) @ weights


def only_operators(work):
    calls = [call for graph in work.model.graphs.values() for call in graph.calls]
    if kernels := [call.op for call in calls if call.kind == "kernel"]:
        return f"{kernels[0]} is a TensorIR function. Use Relax's own operators."
    return None


SPEC = Spec(
    format=1,
    kind="program",
    model=True,
    order=2,
    title="A small CNN",
    statement="""
`small_cnn()` returns a model for 3 grey images of 10 × 6 pixels. Write its `main` with Relax's own
operators, and no TensorIR function:

1. convolve `x` with the 4 `filters` of 3 × 3 (`R.nn.conv2d`);
2. add to each channel its own `bias`, and apply a ReLU;
3. take the maximum of each 2 × 2 tile (`R.nn.max_pool2d`);
4. flatten each image to a row (`R.reshape`), and multiply by `weights`, for 10 scores.

Images are laid out as `[batch, channel, row, column]`, and filters as `[out, in, row, column]`. A
pooling window moves by 1 unless you give it `strides`. `mk.show(small_cnn())` shows the shape after
each call.
""",
    hints=[
        "Broadcasting starts from the last axis, as in NumPy. The channels are not the last axis.",
        "Reshape `bias` to `(4, 1, 1)`. The pooling's stride is 1 unless you say otherwise.",
        "`R.nn.max_pool2d(y, pool_size=(2, 2), strides=(2, 2))`, then `R.reshape(y, (-1, 32))`.",
    ],
    inputs=lambda: [(3, 1, 10, 6), (4, 1, 3, 3), (4,), (32, 10)],
    reference=reference,
    value_points=8,
    requirements=[Requirement("Relax's own operators", 0, only_operators)],
)
