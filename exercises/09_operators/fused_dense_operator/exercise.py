import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import loops_over, reduction, writers


def store(nest):
    output = [buffer for buffer in nest.buffers if buffer.role == "output"][-1]
    return writers(nest, output.name)[-1]


def is_a_schedule(work):
    return None if work.trace else "Return the Schedule, with your steps applied to it."


def one_scratch_buffer(work):
    scratch = [buffer.name for buffer in work.nest.buffers if buffer.role == "scratch"]
    if len(scratch) > 1:
        spare = next(name for name in scratch if name not in reduction(work.nest).writes)
        return (
            f"There are {len(scratch)} scratch buffers: {', '.join(scratch)}. The sums need one.\n"
            f"Remove {spare} by inlining the block that writes it."
        )
    return None


def finishes_each_row(work):
    nest, last = work.nest, store(work.nest)
    rows = loops_over(nest, last, 0)
    if any(loop.id not in reduction(nest).around for loop in rows):
        return (
            "More than one row of sums is made before ReLU sees the first.\n"
            "Move the last block under the product's loop over rows."
        )
    outer = [loop for loop in nest.loops_around(last) if loop.extent != 1][: len(rows)]
    if others := [loop.name for loop in outer if loop not in rows]:
        return f"Loop {others[0]} is outside the loop over rows, so each row is visited again."
    return None


def parallel_rows(work):
    nest = work.nest
    around = nest.loops_around(reduction(nest))
    parallel = [loop for loop in around if loop.kind == "parallel" and loop.extent != 1]
    if not parallel or parallel[0].id not in store(nest).around:
        return "No parallel loop holds both the product and ReLU."
    for block in nest.innermost_blocks:
        if parallel[0].id not in block.around:
            return f"Block {block.name} is outside the parallel loop."
    return None


SPEC = Spec(
    format=1,
    kind="program",
    order=2,
    title="A fused operator and its schedule",
    statement="""
Write `fused_dense_operator(m, n, k)`. It computes `max(X @ W.T + Bias, 0)`, over `X[m, k]`,
`W[n, k]`, `Bias[n]` and the output `[m, n]`. TOPI has an operator for each of the three steps.
Return a **schedule** in which:

- there is at most one scratch buffer, for the sums;
- each row is finished, bias and ReLU included, before the next is begun;
- one parallel loop holds all of that work.

`mk.show(fused_dense_operator(4, 6, 5))` shows the names that TOPI gave the blocks.
""",
    hints=[
        "The three operators are `topi.nn.dense`, `topi.add` and `topi.nn.relu`.",
        'The blocks are `"T_matmul_NT"`, `"T_add"` and `"compute"`. `compute_inline` removes one.',
        "`reverse_compute_at` moves ReLU under the product's first loop. Make that loop parallel.",
    ],
    cases=[{"m": 8, "n": 8, "k": 8}, {"m": 5, "n": 12, "k": 7}],
    inputs=lambda m, n, k: [(m, k), (n, k), (n,)],
    reference=lambda x, w, bias: np.maximum(x @ w.T + bias, 0),
    value_points=2,
    requirements=[
        Requirement("It is a schedule", 0, is_a_schedule),
        Requirement("One scratch buffer", 2, one_scratch_buffer),
        Requirement("Each row is finished before the next", 2, finishes_each_row),
        Requirement("One parallel loop holds all the work", 1, parallel_rows),
    ],
)
