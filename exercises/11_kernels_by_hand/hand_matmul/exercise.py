import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import (
    idle_threads,
    other_launch,
    other_patch,
    uneven_work,
    without_global_copies,
)
from mlckit.grading.budgets import IN_TIRX, once_each, reads_at_most


def a_block_a_tile(work):
    return (
        other_launch(work, threads=256)
        or other_patch(work, (16, 16))
        or idle_threads(work, "output", work.case["m"] * work.case["n"])
        or uneven_work(work)
    )


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=14,
    title="A tiled matmul, at any size",
    statement="""
Compute `C = A @ B`. Each block of 256 threads makes one 16 × 16 tile of `C`, with a thread for each
element. The lesson's matmul needed sizes that its tiles divide. Yours must take any `m`, `n` and
`k`, so tiles can hang over every edge. One way is to put 0 in the part of a tile that hangs over.

A block should read each element of `A` and `B` that it needs only once, into shared memory, with
its threads sharing that fetch, and store each of its results once.
""",
    hints=[
        "Walk along `k` in `(k + 15) // 16` steps. In each, fetch a tile of `A` and one of "
        "`B`, wait, add 16 products, and wait again.",
        "Where a tile hangs over an edge, fill it with 0, which adds nothing to a sum. "
        "`T.if_then_else(test, A[...], T.float32(0))` reads `A` only where the test holds.",
        "A thread outside `C` still fetches for the others, and must reach each barrier. So "
        "guard the two fetches and the last store, and nothing else.",
    ],
    cases=[{"m": 20, "n": 40, "k": 24}, {"m": 33, "n": 16, "k": 50}],
    inputs=lambda m, n, k: [(m, k), (k, n)],
    reference=np.matmul,
    value_points=2,
    requirements=[
        IN_TIRX,
        Requirement("256 threads share the work on each tile", 1, a_block_a_tile),
        without_global_copies(
            reads_at_most(
                0,
                lambda m, n, k: m * k * ((n + 15) // 16),
                "A block reads its rows of A once",
                points=1,
                advice="Fetch a tile of A into shared memory, with one element for each thread.",
            )
        ),
        without_global_copies(
            reads_at_most(
                1,
                lambda m, n, k: k * n * ((m + 15) // 16),
                "A block reads its columns of B once",
                points=1,
                advice="Fetch a tile of B into shared memory, with one element for each thread.",
            )
        ),
        once_each(
            "output",
            "Each element of C is stored once",
            points=1,
            advice="Keep the sum in a variable, and store it after the last step.",
        ),
    ],
)
