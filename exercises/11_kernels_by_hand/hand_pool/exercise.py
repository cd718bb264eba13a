import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_launch, uneven_work, without_global_copies
from mlckit.grading.budgets import IN_TIRX, once_each


def pooled(x):
    padded = np.pad(x, 1, mode="edge")
    return np.max([padded[:-2], x, padded[2:]], axis=0)


def row(n, *, rng):
    """A maximum hides the values that lose, so in one case or another each value must win."""
    falling = -1 - np.cumsum(rng.uniform(0.5, 1.5, n))  # all negative, so that a 0 would win
    peaks = rng.uniform(-1, 1, n) + 3 * (np.arange(n) % 2)
    return [{64: falling, 100: falling[::-1]}.get(n, peaks).astype("float32")]


def a_thread_an_element(work):
    n = work.case["n"]
    return (
        other_launch(work, blocks=1, threads=n)
        or idle_threads(work, "output", n)
        or uneven_work(work)
    )


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=5,
    title="Pooling through shared memory",
    statement="""
`Y[i]` is the largest of `X[i - 1]`, `X[i]` and `X[i + 1]`. At each end there is only one neighbour,
so take the larger of two. Use one block of `n` threads, each of which makes one element of `Y`.

Three threads want each element of `X`, but it should be read from global memory only once. The
threads share that fetch, and pass the values on through shared memory.
""",
    hints=[
        "Make `S = T.alloc_shared((n,))`, and let each thread copy its own element into it.",
        "A thread reads what its neighbours wrote, so it must wait for them: `T.cuda.cta_sync()`.",
        "Start with `best = S[t]`. Under `if t > 0:`, take `T.max(best, S[t - 1])`. Then do "
        "the other side.",
    ],
    cases=[{"n": 64}, {"n": 100}, {"n": 75}],
    inputs=row,
    reference=pooled,
    value_points=1,
    requirements=[
        IN_TIRX,
        Requirement("One block, with a thread for each element", 1, a_thread_an_element),
        without_global_copies(
            once_each(
                "input",
                "Each element of X is read once",
                points=2,
                advice="Copy X into shared memory, and read the neighbours from there.",
            )
        ),
    ],
)
