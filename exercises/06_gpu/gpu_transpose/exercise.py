from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.budgets import at_most


def start(m, n):
    A = te.placeholder((m, n), name="A")
    return te.create_prim_func([A, te.compute((n, m), lambda i, j: A[j, i], name="B")])


def conflict_free(work):
    if not work.counters.shared_loads:
        return "Nothing goes through shared memory yet."
    if work.counters.bank_conflicts:
        return (
            f"Shared memory makes {work.counters.bank_conflicts:,} "
            "extra passes for bank conflicts.\n"
            "A column of the tile lies in one bank. Pad its rows, with storage_align."
        )
    return None


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=3,
    title="A coalesced transpose",
    statement="""
Block `"B"` computes `B[i, j] = A[j, i]`. However you bind its two loops, either the reads or the
writes run down a column. Pass 32 × 32 tiles through shared memory, so that both run along rows and
no byte of a sector is wasted. Then get rid of the bank conflicts. The sides are multiples of 32.

To see who touches what, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("gpu_transpose").program)
gpu_transpose(sch)
mk.threads(sch)
```
""",
    hints=[
        'Give each block a 32 × 32 tile of `B`, with the inner part of `j` on `"threadIdx.x"`.',
        'Fetch the tile with `cache_read`. Bind the *last* loop of the fetch to `"threadIdx.x"`.',
        "`sch.storage_align(fetch, 0, axis=0, factor=32, offset=1)` makes each row 33 long.",
    ],
    cases=[{"m": 64, "n": 96}, {"m": 128, "n": 64}],
    start=start,
    reference=lambda a: a.T,
    value_points=1,
    requirements=[
        at_most(
            "sectors",
            lambda m, n: 2 * m * n // 8,
            "Reads and writes are coalesced",
            points=3,
            advice="A warp's threads should touch neighbouring elements of A, and of B.",
        ),
        Requirement("No bank conflicts", 2, conflict_free),
    ],
)
