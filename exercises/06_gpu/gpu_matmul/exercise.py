import numpy as np
from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.budgets import (
    AUTO_SCHEDULERS,
    BUSY_WARPS,
    ONE_KERNEL,
    by_buffer,
    once_each,
    traffic,
    unshared_fetch,
)
from mlckit.grading.structure import copies_of, in_shared_memory, reduction


def start(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")
    return te.create_prim_func([A, B, C])


def products(work):
    return np.prod(list(work.case.values()))


def unshared(work):
    """The operands that no thread reads from shared memory."""
    return [name for name in "AB" if not copies_of(work.nest, name) & in_shared_memory(work.nest)]


def reuses_global_loads(work):
    rows = [traffic(work, "global", "reads")[name] for name in "AB"]
    if sum(row.elements for row in rows) <= (limit := products(work) // 16):
        return None
    worst = max(rows, key=lambda row: row.elements).buffer
    if worst in unshared(work):
        advice = f"Fetch tiles of {worst} into shared memory, with the threads sharing the work."
    else:
        served = products(work) / traffic(work, "global", "reads")[worst].elements
        larger = f"A load of {worst} serves {served:.3g} products. Give each block a larger tile."
        advice = unshared_fetch(work, worst) or larger
    return f"The global loads are {by_buffer(rows)}; the goal is {limit:,} in all.\n{advice}"


def reuses_shared_loads(work):
    rows, limit = list(traffic(work, "shared", "reads").values()), products(work) // 2
    if len(unshared(work)) == 2:
        return "Neither A nor B goes through shared memory yet."
    if sum(row.elements for row in rows) <= limit:
        return None
    product, shared = reduction(work.nest), in_shared_memory(work.nest)
    if product.writes[0] in shared:
        advice = f"The sums are in {product.writes[0]}. Keep them in local memory."
    elif direct := " and ".join(name for name in product.reads if name in shared):
        advice = f"At each step of k, copy the thread's few values of {direct} to local memory."
    else:
        advice = "Give each thread a 4 × 4 tile of C, and copy its values outside the tile's loops."
    return f"The shared loads are {by_buffer(rows)}; the goal is {limit:,} in all.\n{advice}"


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=5,
    title="Matmul with local and shared tiles",
    statement="""
Block `"C"` is a matmul of `A[m, k]` and `B[k, n]`; each size is a multiple of 32. Schedule it as
one kernel, with at least 32 threads at work in each block, that:

- passes tiles through shared memory;
- stores each element of `C` once;
- makes at most `m * n * k / 16` global loads of `A` and `B`;
- makes at most `m * n * k / 2` shared loads.

The lesson's schedule meets all but the last. For that, add one more level of reuse.

Write the schedule yourself: dlight and MetaSchedule are not allowed.

To see who touches what, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("gpu_matmul").program)
gpu_matmul(sch)
mk.threads(sch)
```
""",
    hints=[
        "A block with a t × t tile of `C` makes `2 * m * n * k / t` global loads. So what is t?",
        "A thread with a 4 × 4 tile needs only 4 values of `A` and 4 of `B` for each `k`.",
        "Start from the lesson's schedule. After each shared fetch, and before "
        '`decompose_reduction`, add `sch.compute_at(sch.cache_read("C", operand, "local"), k_1)`.',
    ],
    cases=[{"m": 64, "n": 64, "k": 64}, {"m": 32, "n": 96, "k": 128}],
    start=start,
    reference=np.matmul,
    value_points=1,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        ONE_KERNEL,
        BUSY_WARPS,
        once_each(
            "output",
            "C is stored once",
            points=2,
            advice="Accumulate in local memory, with cache_write, and copy out after all of k.",
        ),
        Requirement("Each global load serves 32 products", 4, reuses_global_loads),
        Requirement("Each shared load serves 4 products", 3, reuses_shared_loads),
    ],
)
