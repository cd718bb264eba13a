from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_launch, other_patch, too_many_steps
from mlckit.grading.budgets import IN_TIRX, coalesced, once_each


def a_block_a_row(work):
    m, n = work.case["m"], work.case["n"]
    return (
        other_launch(work, blocks=m, threads=64)
        or other_patch(work, (1,))
        or idle_threads(work, "input", m * min(64, n // 4))  # a thread may load four as a vector
        # One thread may add the 64 shares, but not the whole row.
        or too_many_steps(work, 72 + n // 8, "Let each thread add up its own share of the row.")
    )


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=8,
    title="Rows longer than a block",
    statement="""
`Sums[i]` is the sum of row `i` of `A`. Give each row a block of 64 threads. `n` is a multiple of 8,
and may be more or less than 64, so a thread has several elements, or one, or none.

Each thread adds up its own elements, and then the block adds those sums. The reads of `A` should be
coalesced, and each row's sum stored once.
""",
    hints=[
        "Each thread first adds up its own share of the row, in a variable that starts as "
        "`T.float32(0)`. Then the block adds the 64 shares as a tree.",
        "For coalesced reads, neighbouring threads take neighbouring elements. Thread `t` "
        "takes `t`, `t + 64`, `t + 128` and so on.",
        "`for j in range(t, n, 64):` does that. A thread with no elements must still put "
        "its 0 in shared memory.",
    ],
    cases=[{"m": 3, "n": 200}, {"m": 5, "n": 40}],
    inputs=lambda m, n: [(m, n)],
    reference=lambda a: a.sum(axis=1),
    value_points=2,
    requirements=[
        IN_TIRX,
        Requirement("64 threads share each row", 1, a_block_a_row),
        coalesced("The reads of A are coalesced", points=2, verbs=["reads"]),
        once_each(
            "output",
            "Each sum is stored once",
            points=1,
            advice="Keep the running sums in variables and in shared memory.",
        ),
    ],
)
