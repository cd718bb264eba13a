from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import executed
from mlckit.grading.budgets import AUTO_SCHEDULERS, ONE_KERNEL, coalesced, repeated


def start(m, n):
    X = te.placeholder((m, n), name="X")
    k = te.reduce_axis((0, n), name="k")
    return te.create_prim_func([X, te.compute((m,), lambda i: te.sum(X[i, k], axis=k), name="S")])


def one_sum_from_several_threads(work):
    if complaint := repeated(work, "output"):
        return f"{complaint}\nThe partial sums should stay with the threads until the end."
    workers = max(activity.workers for activity in work.activities)
    if workers > work.case["m"] or executed(work, "shuffle"):
        return None
    return "Each row is added up by one thread.\nBind a part of loop k to threadIdx.x."


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=4,
    title="Row sums, by threads that work together",
    statement="""
Block `"S"` sums each row of `X`, with loops `i` and `k`. With one thread a row, a warp reads down a
column. Let the threads of a block share a row instead, so that the reads are coalesced, and store
each sum once. Use one kernel.

Write the schedule yourself: dlight and MetaSchedule are not allowed.

To see who touches what, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("gpu_row_sum").program)
gpu_row_sum(sch)
mk.threads(sch)
```
""",
    hints=[
        "A reduction loop cannot be `parallel`, but it can be bound to `threadIdx.x`.",
        "Neighbouring threads should take neighbouring columns, so bind the *inner* part of `k`.",
        'Split `k` by 32. Bind `i` to `"blockIdx.x"`, and the inner `k` to `"threadIdx.x"`.',
    ],
    cases=[{"m": 24, "n": 512}, {"m": 10, "n": 200}],
    start=start,
    reference=lambda x: x.sum(axis=1),
    value_points=1,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        ONE_KERNEL,
        coalesced("Reads are coalesced", points=3, verbs=["reads"]),
        Requirement(
            "Several threads share each row, and its sum is stored once",
            1,
            one_sum_from_several_threads,
        ),
    ],
)
