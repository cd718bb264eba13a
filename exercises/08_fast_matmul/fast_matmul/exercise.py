import math
import re

import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import reduction, shared_loops, writers
from mlckit.ir.records import Statement

MAX_TILE = 512  # values: 32 registers of 16 lanes, the most that a CPU has
WIDE = 256  # columns; a narrower case is only for its values


def product_loops(work):
    """The loops around the multiply-add, outermost first, each with the axis that it drives."""
    block = reduction(work.nest)
    axes = {loop: axis for axis in work.nest.axes(block) for loop in axis.loops}
    loops = work.nest.loops_around(block)
    return [(loop, axes[loop.id]) for loop in loops if loop.extent != 1 and loop.id in axes]


def vector_loops(work):
    return [loop for loop, _ in product_loops(work) if loop.kind == "vectorized"]


def vectorized(work):
    return None if vector_loops(work) else "No loop around the multiply-add is vectorized yet."


def tiled(work):
    loops = product_loops(work)
    for depth in (depth for depth, (_, axis) in enumerate(loops) if axis.kind == "reduce"):
        inside = [(loop, axis) for loop, axis in loops[depth:] if axis.kind == "spatial"]
        size = math.prod(loop.extent for loop, _ in inside)
        if len({axis.name for _, axis in inside}) >= 2 and size <= MAX_TILE:
            return None
    return (
        f"There is no tile of up to {MAX_TILE} sums inside the loop over k.\n"
        "Split i and j, and move the inner part of each inside k."
    )


def packed(work):
    nest, block = work.nest, reduction(work.nest)
    b = [buffer.name for buffer in nest.buffers if buffer.role == "input"][1]
    if b in block.reads:
        return f"The multiply-add reads straight from {b}. Copy it into panels first."
    for buffer in (buffer for buffer in nest.buffers if buffer.name in block.reads):
        for copy in writers(nest, buffer.name):
            if len(buffer.shape) > 2 or shared_loops(nest, copy, block):
                if comes_from(nest, copy, b):
                    return None
    return (
        f"The copy of {b} has the same long rows as {b}.\n"
        "Make it a panel at a time with compute_at, or change its layout."
    )


def comes_from(nest, block, buffer):
    earlier = nest.blocks[: nest.blocks.index(block)]
    feeding = (other for other in earlier if set(other.writes) & set(block.reads))
    return buffer in block.reads or any(comes_from(nest, other, buffer) for other in feeding)


def parallel(work):
    if not any(loop.kind == "parallel" for loop, _ in product_loops(work)):
        return "No loop around the multiply-add is parallel yet."
    return None


def unguarded(work):
    if not vector_loops(work):
        return "There are no vectors yet, so there is nothing to keep whole at the edges."
    rows = work.nest.rows[work.nest.rows.index(reduction(work.nest)) :]
    first = next(row.text for row in rows if isinstance(row, Statement))
    guard = re.findall(r"\w+", first) if first.startswith("where ") else []
    for loop in vector_loops(work):
        if loop.name in guard:
            return (
                f"With n={work.case['n']}, a guard tests each lane of {loop.name}, "
                "so TVM makes it a plain loop again.\nPad the columns to whole tiles."
            )
    return None


def when_wide(title, test):
    return Requirement(title, 1, lambda work: test(work) if work.case["n"] >= WIDE else None)


SPEC = Spec(
    format=1,
    kind="program",
    order=1,
    title="A matmul as fast as NumPy's",
    statement="""
`fast_matmul(m, n, k)` returns a Schedule over `A[m, k]`, `B[k, n]` and `C[m, n]`, with `C = A @ B`.
Use TensorIR and schedule primitives only. It must be right at every size from 1 up, and wherever
`n` is at least 256:

- the multiply-add is vectorized;
- a tile of rows and columns, of at most 512 sums, sits inside the loop over `k`;
- it reads `B` from packed panels;
- a loop around it is parallel;
- no guard stands on its vector lanes, even where the tile does not divide `n`.

Each of these earns a point. Once the values are right, the check also times your schedule beside
`np.matmul`. That ratio is for you to raise, and never changes your score.
""",
    hints=[
        "Split `i` by 4 and `j` by `2 * cpu.lanes`. Reorder to panel, strip, `k`, row, column. "
        "Unroll the row, and vectorize the column.",
        '`pack = sch.cache_read("C", 1, "global")` and `sch.compute_at(pack, panel)` pack a panel. '
        "Call `parallel` before `decompose_reduction`.",
        'Where the tile does not divide `n`, start with `sch.pad_einsum("C", [1, columns, 1])`. '
        'Its blocks `"B_pad"` and `"C_pad"` take the place of the two caches.',
        "At size 1, `compute_at` drops loops unless you pass `preserve_unit_loops=True`. "
        'For speed at a ragged `m`: `sch.annotate(strip, "pragma_loop_partition_hint", 1)`.',
    ],
    cases=[{"m": 32, "n": 512, "k": 24}, {"m": 37, "n": 301, "k": 19}, {"m": 3, "n": 5, "k": 1}],
    inputs=lambda m, n, k: [(m, k), (k, n)],
    reference=np.matmul,
    value_points=3,
    requirements=[
        when_wide("The multiply-add is vectorized", vectorized),
        when_wide("A register tile", tiled),
        when_wide("B is packed", packed),
        when_wide("All cores", parallel),
        when_wide("Whole vectors at a ragged edge", unguarded),
    ],
    timed={"m": 600, "n": 1000, "k": 500},
)
