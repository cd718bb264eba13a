import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import (
    idle_threads,
    other_launch,
    other_patch,
    uneven_work,
    without_global_copies,
)
from mlckit.grading.budgets import IN_TIRX, reads_at_most


def a_thread_an_element(work):
    n = work.case["n"]
    return (
        other_launch(work, blocks=n // 64, threads=64)
        or other_patch(work, (64,))
        or idle_threads(work, "output", n)
        or uneven_work(work)
    )


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=7,
    title="A convolution, with a halo",
    statement="""
`Y[i]` is the sum of `X[i + j] * W[j]`, for `j` from 0 to `k - 1`. Each block of 64 threads makes 64
elements of `Y`, one for each thread. `n` is a multiple of 64, and `k` is at most 32.

A block needs its own 64 elements of `X`, and the `k - 1` that follow. Those are its **halo**. Each
block should read the elements of `X` and `W` that it needs only once, into shared memory, with
its threads sharing that fetch.
""",
    hints=[
        "Make two shared buffers: one of `64 + k - 1` elements for `X`, and one of `k` for `W`.",
        "There are more elements than threads. Every thread fetches one, and the first `k - "
        "1` fetch a second, 64 places further on. The first `k` also fetch a weight.",
        "One barrier, after all the fetches, is enough. Start the sum as `T.float32(0)`: a "
        "plain `0` makes an integer.",
    ],
    cases=[{"n": 128, "k": 5}, {"n": 192, "k": 8}],
    inputs=lambda n, k: [(n + k - 1,), (k,)],
    reference=lambda x, w: np.correlate(x, w, "valid"),
    value_points=1,
    requirements=[
        IN_TIRX,
        Requirement("64 threads share the work on 64 elements", 1, a_thread_an_element),
        without_global_copies(
            reads_at_most(
                0,
                lambda n, k: n // 64 * (64 + k - 1),
                "A block reads its part of X once",
                points=2,
                advice="Fetch the block's 64 elements and its halo into shared memory.",
            )
        ),
        without_global_copies(
            reads_at_most(
                1,
                lambda n, k: n // 64 * k,
                "A block reads W once",
                points=1,
                advice="Let the first k threads fetch W into shared memory.",
            )
        ),
    ],
)
