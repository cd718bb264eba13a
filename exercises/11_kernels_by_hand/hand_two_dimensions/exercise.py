from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_launch
from mlckit.grading.budgets import IN_TIRX, coalesced


def a_thread_an_element(work):
    m, n = work.case["m"], work.case["n"]
    if complaint := other_launch(work, blocks=1, threads=m * n):
        return complaint
    if sorted(block := work.launches[0].block) != sorted((1, m, n)):
        return (
            f"The block's shape is {block}, but the picture has {m} rows and {n} columns.\n"
            "Ask T.thread_id for two indices: one for the row, and one for the column."
        )
    return idle_threads(work, "output", m * n)


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=3,
    title="Threads in two dimensions",
    statement="""
Turn a picture upside down: `B[i, j] = A[m - 1 - i, j]`. Use one block with two thread indices, and
a thread for each element. There are at most 1,024 elements, and `n` is a multiple of 8.

Choose which thread index is the row and which the column, so that the reads and the writes are
coalesced.
""",
    hints=[
        "`x, y = T.thread_id([width, height])` launches `width * height` threads, each with "
        "two indices.",
        "The *first* index changes fastest within a warp. In a buffer, the *last* index "
        "runs along a row.",
        "So the first index is the column: `j, i = T.thread_id([n, m])`.",
    ],
    cases=[{"m": 16, "n": 32}, {"m": 12, "n": 40}],
    inputs=lambda m, n: [(m, n)],
    reference=lambda a: a[::-1],
    value_points=1,
    requirements=[
        IN_TIRX,
        Requirement(
            "One block in two dimensions, with a thread for each element", 1, a_thread_an_element
        ),
        coalesced("Reads and writes are coalesced", points=2),
    ],
)
