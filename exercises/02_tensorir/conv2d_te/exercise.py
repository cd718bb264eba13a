import numpy as np

from mlckit.grading import Spec
from mlckit.grading.structure import TENSOR_EXPRESSION, TOPI


def reference(a, w):
    windows = np.lib.stride_tricks.sliding_window_view(a, w.shape[2:], axis=(2, 3))
    return np.einsum("bqyxij,oqij->boyx", windows, w)


SPEC = Spec(
    format=1,
    kind="program",
    order=6,
    title="Convolution, in Tensor Expression",
    statement="""
Write `conv2d_te(n, ci, h, w, co, k)`: the same computation as `conv2d`, built with `te.compute`.
Return the tensors `[A, W, C]`. The ready operators of `topi` are not allowed.
""",
    hints=[
        "Each index that is summed over needs a `te.reduce_axis`. There are three.",
        "`te.sum` takes a list of them: `te.sum(..., axis=[q, dy, dx])`.",
    ],
    cases=[
        {"n": 1, "ci": 1, "h": 8, "w": 8, "co": 2, "k": 3},
        {"n": 2, "ci": 3, "h": 7, "w": 9, "co": 4, "k": 3},
        {"n": 3, "ci": 2, "h": 9, "w": 6, "co": 1, "k": 2},
        {"n": 2, "ci": 2, "h": 6, "w": 7, "co": 3, "k": 4},
    ],
    inputs=lambda n, ci, h, w, co, k: [(n, ci, h, w), (co, ci, k, k)],
    reference=reference,
    value_points=4,
    requirements=[TENSOR_EXPRESSION],
    forbids=TOPI,
)
