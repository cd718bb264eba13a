import numpy as np

from mlckit.grading import Spec
from mlckit.grading.structure import TENSOR_EXPRESSION, TOPI

SPEC = Spec(
    format=1,
    kind="program",
    order=5,
    title="Broadcast add, in Tensor Expression",
    statement="""
Write `broadcast_add_te(m, n)`: the same computation as `broadcast_add`, built with `te.compute`.
Return the tensors `[A, B, C]`. The ready operators of `topi` are not allowed, and `A + B` on
whole tensors is one of them.
""",
    hints=[
        "`te.compute` takes the output's shape, and a function that gives one of its elements.",
        'It has the form `te.compute((m, n), lambda i, j: ..., name="C")`.',
    ],
    cases=[{"m": 4, "n": 4}, {"m": 3, "n": 7}, {"m": 9, "n": 2}],
    inputs=lambda m, n: [(m, n), (n,)],
    reference=np.add,
    value_points=3,
    requirements=[TENSOR_EXPRESSION],
    forbids=TOPI,
)
