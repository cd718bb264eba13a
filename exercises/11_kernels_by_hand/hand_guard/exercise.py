from functools import partial

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import accesses, idle_threads, other_launch, uneven_work
from mlckit.grading.budgets import IN_TIRX


def a_thread_a_difference(work):
    n = work.case["n"]
    for row in accesses(work, "global", "reads"):
        if row.threads > n:
            return (
                f"{row.threads} threads read {row.buffer}, but it has only {n} elements.\n"
                "Put the reads under the guard too."
            )
    return idle_threads(work, "output", n - 1) or uneven_work(work)


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=2,
    title="More threads than elements",
    statement="""
Compute the differences `Y[i] = X[i + 1] - X[i]`. `X` has `n` elements, so `Y` has `n - 1`. Use one
block of 128 threads, with a thread for each difference. `n` is at most 128. The threads that are
left over must touch nothing.
""",
    hints=[
        "Put the work under an `if` on `t`.",
        "The last element of `Y` is `Y[n - 2]`. Which is the last thread with work to do?",
    ],
    cases=[{"n": 50}, {"n": 128}],
    inputs=lambda n: [(n,)],
    reference=lambda x: x[1:] - x[:-1],
    value_points=2,
    requirements=[
        IN_TIRX,
        Requirement("One block of 128 threads", 1, partial(other_launch, blocks=1, threads=128)),
        Requirement("A thread for each difference, and the rest idle", 1, a_thread_a_difference),
    ],
)
