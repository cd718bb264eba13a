from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import accesses
from mlckit.grading.budgets import AUTO_SCHEDULERS, coalesced, conflict_free, once_each


def start(m, n):
    A = te.placeholder((m, n), name="A")
    return te.create_prim_func([A, te.compute((n, m), lambda i, j: A[j, i], name="B")])


def through_tiles(work):
    if not accesses(work, "shared", "reads"):
        return "Nothing goes through shared memory yet."
    floats = max(launch.shared_bytes for launch in work.launches) // 4
    sides = [side for row in accesses(work, "global", "writes") for side in row.patch]
    if not 32 * 32 <= floats < 2 * 32 * 32 or min(sides) < 32:
        return (
            f"A block's {floats:,} floats of shared memory are not one 32 × 32 tile.\n"
            "Split both loops by 32, and attach the fetch inside the two outer parts."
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
no byte of a sector is wasted. Read each element of `A` once, and get rid of the bank conflicts. The
sides are multiples of 32.

Write the schedule yourself: dlight and MetaSchedule are not allowed.

To see who touches what, run these lines in a new cell:

```python
sch = mk.schedule(mk.exercise("gpu_transpose").program)
gpu_transpose(sch)
mk.threads(sch)
```
""",
    hints=[
        "Give each block a 32 × 32 tile of `B`. Bind the inner part of `i` to "
        '`"threadIdx.y"`, and the inner part of `j` to `"threadIdx.x"`.',
        "Fetch the tile with `cache_read`, and `compute_at` the innermost loop. Bind the fetch's "
        'own two loops too: the first to `"threadIdx.y"`, and the *last* to `"threadIdx.x"`.',
        "`sch.storage_align(fetch, 0, axis=0, factor=32, offset=1)` makes each row 33 long.",
    ],
    cases=[{"m": 64, "n": 96}, {"m": 128, "n": 64}],
    start=start,
    reference=lambda a: a.T,
    value_points=1,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        coalesced("Reads and writes are coalesced", points=2),
        once_each(
            "input",
            "Each element of A is read once",
            points=1,
            advice="Let each block fetch only its own tile of A, and only once.",
        ),
        Requirement("32 × 32 tiles pass through shared memory", 1, through_tiles),
        conflict_free(
            points=1,
            advice="A column lies in 32 different banks when the rows' length is odd. "
            "Pad them, with storage_align.",
        ),
    ],
)
