import math

import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import accesses, idle_threads
from mlckit.grading.budgets import IN_TIRX, at_most


def values(n, bins, *, rng):
    """Every bin has something to count, and the first has most."""
    drawn = rng.integers(0, bins, n - bins) * (np.arange(n - bins) % 4 > 0)
    return [rng.permutation(np.concatenate([np.arange(bins), drawn])).astype("int32")]


def a_thread_an_element(work):
    n, x = work.case["n"], work.nest.buffers[0].name
    for launch, activity in zip(work.launches, work.activities, strict=True):
        reads_x = any((row.buffer, row.space) == (x, "global") for row in activity.accesses)
        if reads_x and (threads := math.prod(launch.block)) != 128:
            return f"A block that reads {x} should have 128 threads, but it has {threads}."
    if complaint := idle_threads(work, "input", n):
        return complaint
    for row in accesses(work, "global", "reads"):
        if row.buffer == x and row.most >= 8:
            return f"One thread makes {row.most} reads of {x}.\nLet each read only its own element."
    return None


def by_shared_atomics(work):
    advice = "Let each thread add 1 to its element's bin in shared memory, with T.cuda.atomic_add."
    n, bins = work.case["n"], work.case["bins"]
    atomics = accesses(work, "shared", "atomics")
    if (count := sum(row.elements for row in atomics)) < n:
        return f"{count} of the {n} elements are counted by an atomic on shared memory.\n{advice}"
    if (most := max(row.most for row in atomics)) >= 32:
        return f"One thread makes {most} of the atomics on shared memory.\n{advice}"
    for row in accesses(work, "shared", "reads"):
        if row.most > 4 * bins:  # each of the four warps may have counts of its own
            return f"One thread makes {row.most} reads of {row.buffer}, to count alone.\n{advice}"
    return None


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=12,
    title="A histogram",
    statement="""
Each element of `X` is a whole number from 0 to `bins - 1`. `Counts[v]` is how many of them equal
`v`. Use a thread for each element, in blocks of 128. `n` need not be a multiple of 128, and `bins`
is at most 128. `Counts` does not start as zeros.

Atomics on global memory queue up, so let each block count in shared memory first: each thread adds
its element there, with an atomic. The budget is one global store to clear each bin, and one more
for each bin in each block. An atomic counts as a store.
""",
    hints=[
        "Use two kernels. The first sets `Counts` to 0. In the second, "
        "`T.cuda.atomic_add(Counts.ptr_to([X[i]]), 1)` gives the right values. Get that to "
        "work first.",
        'Now give each block its own counts: `T.alloc_shared((bins,), "int32")`. Those must '
        "be cleared too. Atomics work on them in the same way.",
        "The second kernel has three parts, with a barrier between each two: clear, count, "
        "and add each of the block's counts to `Counts` with an atomic.",
    ],
    cases=[{"n": 500, "bins": 10}, {"n": 256, "bins": 33}],
    inputs=values,
    reference=lambda x, *, case: np.bincount(x, minlength=case["bins"]).astype("int32"),
    value_points=1,
    requirements=[
        IN_TIRX,
        Requirement("A thread for each element, in blocks of 128", 1, a_thread_an_element),
        at_most(
            "global_stores",
            lambda n, bins: bins * (1 + (n + 127) // 128),
            "One global store for each bin and block, and one to clear it",
            points=2,
            advice="Count in shared memory, and add each block's counts to the result at the end.",
        ),
        Requirement("Each block counts with atomics on shared memory", 1, by_shared_atomics),
    ],
)
