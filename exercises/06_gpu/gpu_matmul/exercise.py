import numpy as np
from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.budgets import ONE_KERNEL, WHOLE_WARPS, at_most


def start(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")
    return te.create_prim_func([A, B, C])


def reuses_shared_loads(work):
    loads, limit = work.counters.shared_loads, np.prod(list(work.case.values())) // 2
    if not loads:
        return "Nothing goes through shared memory yet."
    if loads > limit:
        return (
            f"The threads make {loads:,} shared loads; the goal is at most {limit:,}.\n"
            "At each step of k, copy the thread's few values of A and B to local memory."
        )
    return None


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=5,
    title="Matmul with local and shared tiles",
    statement="""
Block `"C"` is a matmul of `A[m, k]` and `B[k, n]`; each size is a multiple of 32. Schedule it as
one kernel, with at least 32 threads a block, that:

- stores each element of `C` once;
- makes at most `m * n * k / 16` global loads;
- makes at most `m * n * k / 2` shared loads.

The lesson's schedule meets the first two. For the third, add one more level of reuse.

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
        'After the shared fetch, add `sch.cache_read("C", operand, "local")`, at the inner `k`.',
    ],
    cases=[{"m": 64, "n": 64, "k": 64}, {"m": 32, "n": 96, "k": 128}],
    start=start,
    reference=np.matmul,
    value_points=1,
    requirements=[
        ONE_KERNEL,
        WHOLE_WARPS,
        at_most(
            "global_stores",
            lambda m, n, k: m * n,
            "C is stored once",
            points=2,
            advice="Accumulate in local memory, with cache_write.",
        ),
        at_most(
            "global_loads",
            lambda m, n, k: m * n * k // 16,
            "Each global load serves 32 products",
            points=4,
            advice="Fetch tiles of A and B into shared memory, with the threads sharing the work.",
        ),
        Requirement("Each shared load serves 4 products", 3, reuses_shared_loads),
    ],
)
