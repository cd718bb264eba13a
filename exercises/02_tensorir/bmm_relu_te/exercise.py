import numpy as np

from mlckit.grading import Spec
from mlckit.grading.structure import TENSOR_EXPRESSION, TOPI

SPEC = Spec(
    format=1,
    kind="program",
    order=7,
    title="Batched matmul with ReLU, in Tensor Expression",
    statement="""
Write `bmm_relu_te(b, m, n, k)`: the same computation as `bmm_relu`, built with `te.compute`.
Return the tensors `[A, B, C]`. The ready operators of `topi` are not allowed.
""",
    hints=[
        "A `te.sum` must be the whole body of its `te.compute`, so you need two stages.",
        "The second stage is `te.max(Y[p, i, j], 0)`. Leave `Y` out of the list that you return.",
    ],
    cases=[
        {"b": 1, "m": 8, "n": 8, "k": 8},
        {"b": 3, "m": 5, "n": 7, "k": 4},
        {"b": 2, "m": 6, "n": 3, "k": 9},
    ],
    inputs=lambda b, m, n, k: [(b, m, k), (b, k, n)],
    reference=lambda a, b: np.maximum(a @ b, 0),
    value_points=3,
    requirements=[TENSOR_EXPRESSION],
    forbids=TOPI,
)
