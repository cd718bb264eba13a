import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_launch, other_patch, uneven_work
from mlckit.grading.budgets import IN_TIRX, coalesced


def a_block_a_patch(work):
    return (
        other_launch(work, threads=128)
        or other_patch(work, (4, 32))
        or idle_threads(work, "output", work.case["m"] * work.case["n"])
        or uneven_work(work)
    )


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=4,
    title="A grid of blocks",
    statement="""
Compute a times table, `C[i, j] = U[i] * V[j]`. It can be too large for one block, so cover it with
a grid. Each block has 128 threads, and takes a patch of 4 rows by 32 columns, with a thread for
each element. The patches at the edges may hang over. `n` is a multiple of 8, and the writes should
be coalesced.
""",
    hints=[
        "`bx, by = T.cta_id([across, down])` launches a grid of blocks. Round up: `(n + 31) "
        "// 32` patches cover `n` columns.",
        "With `x, y = T.thread_id([32, 4])`, a thread's column is `bx * 32 + x`. Its row is "
        "found in the same way.",
        "Guard both edges: `if i < m and j < n:`.",
    ],
    cases=[{"m": 10, "n": 72}, {"m": 33, "n": 40}],
    inputs=lambda m, n: [(m,), (n,)],
    reference=np.outer,
    value_points=2,
    requirements=[
        IN_TIRX,
        Requirement("128 threads for each patch of 4 × 32", 1, a_block_a_patch),
        coalesced("The writes are coalesced", points=1, verbs=["writes"]),
    ],
)
