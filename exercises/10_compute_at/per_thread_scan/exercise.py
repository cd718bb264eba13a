import math

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, uneven_work
from mlckit.grading.budgets import AUTO_SCHEDULERS, ONE_KERNEL, once_each, repeated, traffic
from mlckit.grading.structure import copies_of


def a_thread_a_column(work):
    launch, columns = work.launches[0], work.case["columns"]
    block, threads = math.prod(launch.block), math.prod(launch.block + launch.grid)
    if not columns <= threads < columns + block:
        return f"{threads:,} threads are launched for {columns} columns."
    if block < 32:
        return "A block has fewer than 32 threads."
    if (workers := work.activities[0].workers) < columns:
        return f"The sums of the {columns} columns are made by only {workers} of the threads."
    return idle_threads(work, "output", columns) or uneven_work(work)


def all_in_local_memory(work):
    if complaint := repeated(work, "output"):
        return f"{complaint}\nKeep the running sums in a scratch buffer, and make that local."
    x, out = (buffer.name for buffer in work.nest.buffers if buffer.role != "scratch")
    for space in ("global", "shared"):
        for name in traffic(work, space, "writes").keys() - {out, *copies_of(work.nest, x)}:
            return f"{name} is in {space} memory.\nPut the sums in local memory, with set_scope."
    return None


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=1,
    title="A scan inside its consumer",
    statement="""
`per_thread_scan(rows, columns)` returns a GPU program over `X[rows, columns]` and
`Out[columns]`. It takes the running sum down each column of `X`, and `Out` is 17 times the last row
of that. It is tried at 100 × 256, and at a width that no warp divides.

Make it one kernel, with one thread a column and at least 32 threads a block. Keep the running sums
in local memory, and read each element of `X` once. Either of the lesson's two forms will do, but
try it without looking.

Write the schedule yourself: dlight and MetaSchedule are not allowed.
""",
    hints=[
        'Make a block `"scan"` that fills a whole column of a scratch buffer `S`, with the loop '
        "over rows inside it. A second block makes `Out` from the last row.",
        "TVM will not move or bind a block that reads what it writes. So declare only what it "
        "needs from outside: `T.reads(X[0:rows, vc])` and `T.writes(S[0:rows, vc])`.",
        "Split the scan's column loop by 32, and bring the consumer under the inner part with "
        "`reverse_compute_at`.",
        'Then `sch.set_scope("scan", 0, "local")`, and bind the two loops.',
    ],
    cases=[{"rows": 100, "columns": 256}, {"rows": 37, "columns": 70}],
    inputs=lambda rows, columns: [(rows, columns)],
    reference=lambda x: 17 * x.cumsum(axis=0)[-1],
    value_points=2,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        ONE_KERNEL,
        Requirement("One thread a column", 2, a_thread_a_column),
        Requirement("The sums stay in local memory", 2, all_in_local_memory),
        once_each(
            "input",
            "Each element is read once",
            points=2,
            advice="Make each running sum from the one before it, in that column's thread alone.",
        ),
    ],
)
