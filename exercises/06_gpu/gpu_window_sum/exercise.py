import numpy as np
from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import accesses, idle_threads
from mlckit.grading.budgets import (
    AUTO_SCHEDULERS,
    by_buffer,
    repeated,
    threads_a_block,
    traffic,
    unshared_fetch,
)
from mlckit.grading.structure import buffer_named, copies_of, in_shared_memory, reduction

WIDTH = 9


def start(n):
    X = te.placeholder((n + WIDTH - 1,), name="X")
    r = te.reduce_axis((0, WIDTH), name="r")
    return te.create_prim_func([X, te.compute((n,), lambda i: te.sum(X[i + r], axis=r), name="S")])


def loads_inputs_once(work):
    inputs = copies_of(work.nest, "X")
    rows = [row for name, row in traffic(work, "global", "reads").items() if name in inputs]
    loads = sum(row.elements for row in rows)
    needed = work.case["n"] + (WIDTH - 1) * min(np.prod(launch.grid) for launch in work.launches)
    if not inputs & in_shared_memory(work.nest):
        return (
            f"X does not pass through shared memory. The global loads are {by_buffer(rows)}.\n"
            'Fetch it with cache_read into "shared", with the block\'s threads sharing the work.'
        )
    if loads > needed:
        found = f"The global loads are {by_buffer(rows)}, but the blocks need only {needed:,}."
        advice = "Attach the fetch to the thread loop, so that it runs once for the block's part."
        return f"{found}\n{unshared_fetch(work, 'X') or advice}"
    fetchers = max(row.threads for row in accesses(work, "global", "reads") if row.buffer == "X")
    adders = work.activities[-1].workers
    if 4 * fetchers < adders:  # a thread may load four as a vector
        return (
            f"{fetchers} threads fetch X for {adders:,} that add, so too few threads do the work.\n"
            "Split the fetch's loop with factors=[None, 128], and bind its inner part."
        )
    return None


def sums_in_local_memory(work):
    total = buffer_named(work.nest, reduction(work.nest).writes[0])
    if total.scope != "local":
        return (
            f"The running sum is in {total.name}, which is in {total.scope} memory.\n"
            'Keep it in the thread, with cache_write into "local".'
        )
    complaint = repeated(work, "output")
    return complaint and f"{complaint}\nAttach the copy to the thread loop, outside loop r."


def blocks_of_128(work):
    launch = work.launches[-1]
    half = np.prod(launch.grid + launch.block) // 2  # the last block may hang over
    return threads_a_block(128, points=0).test(work) or idle_threads(work, "output", half)


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=2,
    title="Window sum through shared memory",
    statement="""
Block `"S"` computes `S[i] = X[i] + X[i + 1] + ... + X[i + 8]`, with loops `i` and `r`. Schedule it
in blocks of 128 threads, which all compute sums, so that:

- each block copies its part of `X` to shared memory once, with its threads sharing that work;
- each sum is kept in local memory, and stored once.

Write the schedule yourself: dlight and MetaSchedule are not allowed.

To see who touches what, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("gpu_window_sum").program)
gpu_window_sum(sch)
mk.threads(sch)
```
""",
    hints=[
        "Split `i` by 128, and bind both parts. Then there are two caches: `cache_read` into "
        '`"shared"`, and `cache_write` into `"local"`.',
        "Attach both to the thread loop, with `compute_at` and `reverse_compute_at`.",
        'Split the fetch\'s own loop by 128, and bind its inner part to `"threadIdx.x"` too.',
    ],
    cases=[{"n": 1024}, {"n": 700}],
    start=start,
    reference=lambda x: np.lib.stride_tricks.sliding_window_view(x, WIDTH).sum(axis=1),
    value_points=1,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        Requirement("128 threads a block", 1, blocks_of_128),
        Requirement("Each block loads its inputs once", 3, loads_inputs_once),
        Requirement("Each sum is kept in local memory, and stored once", 1, sums_in_local_memory),
    ],
)
