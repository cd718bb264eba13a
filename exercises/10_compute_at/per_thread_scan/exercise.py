import math

from mlckit.grading import Requirement, Spec
from mlckit.grading.budgets import ONE_KERNEL, at_most


def a_thread_a_column(work):
    launch, columns = work.launches[0], work.case["columns"]
    block, threads = math.prod(launch.block), math.prod(launch.block + launch.grid)
    if not columns <= threads < columns + block:
        return f"{threads:,} threads are launched for {columns} columns."
    return "A block has fewer than 32 threads." if block < 32 else None


def all_in_local_memory(work):
    if work.counters.global_stores > work.case["columns"] or work.counters.shared_stores:
        return "The running sums leave the thread.\nPut them in local memory, with set_scope."
    return None


SPEC = Spec(
    format=1,
    kind="program",
    gpu=True,
    order=1,
    title="A scan inside its consumer",
    statement="""
`per_thread_scan(rows, columns)` returns a scheduled program over `X[rows, columns]` and
`Out[columns]`. It takes the running sum down each column of `X`, and `Out` is 17 times the last row
of that. It is tried at 100 × 256, and at a width that no warp divides.

Make it one kernel, with one thread a column and at least 32 threads a block. Keep the running sums
in local memory, and read each element of `X` once. Either of the lesson's two forms will do, but
try it without looking.
""",
    hints=[
        "Make a block that handles a whole column, with the loop over rows inside it.",
        "Split the column loop, and bring the consumer under it with `reverse_compute_at`.",
        'Then `sch.set_scope("scan", 0, "local")`, and bind the two loops.',
    ],
    cases=[{"rows": 100, "columns": 256}, {"rows": 37, "columns": 70}],
    inputs=lambda rows, columns: [(rows, columns)],
    reference=lambda x: 17 * x.cumsum(axis=0)[-1],
    value_points=2,
    requirements=[
        ONE_KERNEL,
        Requirement("One thread a column", 2, a_thread_a_column),
        Requirement("The sums stay in local memory", 2, all_in_local_memory),
        at_most(
            "global_loads",
            lambda rows, columns: rows * columns,
            "Each element is read once",
            points=2,
            advice="Something is computed again, or read back from global memory.",
        ),
    ],
)
