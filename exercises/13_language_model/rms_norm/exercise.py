import numpy as np

from mlckit.grading import Spec


def inputs(tokens, width, eps, *, rng):
    x = rng.standard_normal((tokens, width), "float32") + 0.5
    x[::2] *= np.sqrt(np.float32(eps))  # rows so faint that eps matters
    return [x, rng.standard_normal(width, "float32")]


def reference(x, g, *, case):
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + case["eps"]) * g


SPEC = Spec(
    format=1,
    kind="program",
    order=1,
    title="RMS norm",
    statement=r"""
Write `rms_norm(tokens, width, eps)`, which returns a program over `X[tokens, width]`, `G[width]`
and `Y[tokens, width]`. It divides each row by its root mean square, and then scales each column:

$$Y_{ti} = \frac{X_{ti}}{\sqrt{\operatorname{mean}_k(X_{tk}^2) + \epsilon}} \, G_i$$

Write it yourself: the ready kernels of `topi.nn`, `relax.frontend.nn` and the kit are not allowed.
""",
    hints=[
        "Use two stages: the sum of the squares of each row, and then `Y`.",
        "A `te.sum` must be the whole of its compute. So divide by `width` in the second stage.",
        "`eps` goes inside the root: `te.sqrt(squares[t] / width + eps)`.",
    ],
    cases=[{"tokens": 1, "width": 64, "eps": 1e-5}, {"tokens": 5, "width": 24, "eps": 1e-3}],
    inputs=inputs,
    reference=reference,
    value_points=4,
    forbids=["tvm.topi.nn", "tvm.relax.frontend.nn", "mlckit.library.llm"],
)
