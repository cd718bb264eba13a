from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_patch, uneven_work
from mlckit.grading.budgets import IN_TIRX, once_each, threads_a_block


def two_kernels(work):
    if (count := len(work.launches)) != 2:
        return f"The program should launch 2 kernels, but it launches {count}."
    return (
        threads_a_block(64, points=0).test(work)
        or other_patch(work, (64,))
        or idle_threads(work, "output", work.case["n"])
        or uneven_work(work)
    )


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=10,
    title="A prefix sum across blocks",
    statement="""
Compute the same prefix sum `Y`, now with blocks of 64 threads. `n` is a multiple of 64. A block
needs the sum of everything before it, but blocks cannot wait for each other. So use two kernels.
In both, a block takes its own 64 elements, and its threads share the work on them.

There is a second output, which the kernels can use to talk: `Totals[b]` is the sum of block `b`'s
own 64 elements of `X`. Read each element of `X` only once.
""",
    hints=[
        "The first kernel is your last answer, run by each block on its own 64 elements. It "
        "stores those sums in `Y`.",
        "The last thread of a block ends up with the block's total. Let it store that in "
        "`Totals[b]`.",
        'Start the second kernel with another `with T.attr({"tirx.device_entry": True}):`, '
        "and ask for its indices again. Each thread adds `Totals[0]` to `Totals[b - 1]` to "
        "its element of `Y`.",
    ],
    cases=[{"n": 192}, {"n": 320}],
    inputs=lambda n: [(n,)],
    reference=lambda x: (x.reshape(-1, 64).sum(axis=1), x.cumsum()),
    value_points=2,
    requirements=[
        IN_TIRX,
        Requirement("Two kernels, with 64 threads for 64 elements", 2, two_kernels),
        once_each(
            "input",
            "Each element of X is read once",
            points=2,
            advice="The second kernel needs only Totals and Y.",
        ),
    ],
)
