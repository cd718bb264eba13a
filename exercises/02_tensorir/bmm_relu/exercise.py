import numpy as np

from mlckit.grading import Spec

SPEC = Spec(
    format=1,
    kind="program",
    order=3,
    title="Batched matmul with ReLU",
    statement="""
Write `bmm_relu(b, m, n, k)`, which returns a program over `A[b, m, k]`, `B[b, k, n]` and
`C[b, m, n]`. For each of the `b` pairs of matrices, it multiplies them and replaces the negative
results by 0: `C = np.maximum(A @ B, 0)`.

The sizes already use the names `b`, `m`, `n` and `k`, so give your loops other names.

Put each statement in a block, and declare an axis for each loop. That earns points of its own.
""",
    hints=[
        "Start from `mm_relu` in the lesson. What changes when every buffer gains a first axis?",
        "Keep the product in a scratch buffer, made with `T.sblock_alloc_buffer((b, m, n))`.",
        'The first block has the axes "SSSR" and an init. The second has "SSS", and uses `T.max`.',
    ],
    cases=[
        {"b": 1, "m": 8, "n": 8, "k": 8},
        {"b": 3, "m": 5, "n": 7, "k": 4},
        {"b": 2, "m": 6, "n": 3, "k": 9},
    ],
    inputs=lambda b, m, n, k: [(b, m, k), (b, k, n)],
    reference=lambda a, b: np.maximum(a @ b, 0),
    value_points=6,
    declaration_points=2,
)
