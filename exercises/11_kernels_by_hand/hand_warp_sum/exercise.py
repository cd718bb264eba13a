from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import (
    accesses,
    executed,
    idle_threads,
    other_launch,
    other_patch,
    without_global_copies,
)
from mlckit.grading.budgets import IN_TIRX, at_most, coalesced, once_each


def a_block_a_row(work):
    m, n = work.case["m"], work.case["n"]
    return other_launch(work, blocks=m, threads=n) or other_patch(work, (1,))


def by_shuffles(work):
    advice = "Let each thread read one element, and call T.cuda.warp_sum on it."
    warps = work.case["m"] * work.case["n"] // 32
    # A shuffle can at most double the number of elements in a lane's sum.
    if (shuffles := executed(work, "shuffle", by_warps=True)) < 5 * warps:
        return (
            f"{shuffles} shuffles lead to the result, but each of the {warps} warps needs 5 "
            f"to add 32 elements.\n{advice}"
        )
    for row in accesses(work, "global", "reads"):
        if row.most >= 8:
            return f"One thread reads {row.most} elements of {row.buffer} itself.\n{advice}"
    atomics = sum(row.elements for row in accesses(work, "shared", "atomics"))
    passed_on = atomics + sum(row.exchanged for row in accesses(work, "shared", "reads"))
    if work.counters.shared_stores >= 32 * warps and passed_on >= 16 * warps:
        return f"The elements reach their sum through shared memory.\n{advice}"
    return idle_threads(work, "input", 32 * warps)


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=11,
    title="A sum by warps",
    statement="""
Sum each row of `A` again, with a block of `n` threads for each row. `n` is a multiple of 32, and at
most 1,024.

Each thread reads one element, so that the reads are coalesced. This time let each warp add its own
32 elements, by shuffles or with `T.cuda.warp_sum`. Only the warps' sums should pass through shared
memory: one store for each warp. Store each row's sum once.
""",
    hints=[
        "`T.cuda.warp_sum(x)` gives the sum of the warp's 32 values to every one of its "
        "threads. All 32 must call it, so keep it outside any `if`.",
        "Thread `t` is in warp `t // 32`. Let the first thread of each warp, where `t % 32 "
        "== 0`, store that warp's sum in shared memory.",
        "Warps do not run in step with each other, so a barrier comes next. Then thread 0 "
        "adds the `n // 32` sums.",
    ],
    cases=[{"m": 3, "n": 128}, {"m": 2, "n": 96}],
    inputs=lambda m, n: [(m, n)],
    reference=lambda a: a.sum(axis=1),
    value_points=1,
    requirements=[
        IN_TIRX,
        Requirement("A block of n threads for each row", 1, a_block_a_row),
        without_global_copies(
            at_most(
                "shared_stores",
                lambda m, n: m * n // 32,
                "At most one shared store for each warp",
                points=1,
                advice="Add within each warp first, and let one of its threads store the sum.",
            )
        ),
        Requirement("The warps add by shuffles", 1, by_shuffles),
        coalesced("The reads of A are coalesced", points=1, verbs=["reads"]),
        once_each(
            "output",
            "Each sum is stored once",
            points=1,
            advice="Let one thread add the warps' sums in a variable, and then store it.",
        ),
    ],
)
