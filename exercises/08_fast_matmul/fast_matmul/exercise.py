import math

import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import mostly, products

A, B = 0, 1  # positions among the parameters
MAX_TILE = 512  # values: 32 registers of 16 lanes, the most that a CPU has
WIDE = 256  # columns; a narrower case is only for its values


def multiply_adds(work):
    """The statements that multiply. A ragged edge may have one of its own."""
    return products(work.lowered(), A, B)


def operand(store, position):
    """The multiply-add's read of A or of B, or of a copy."""
    return next(load for load in store.loads if load.inputs == (position,))


def steps(work, store):
    """The depths of the loops over k, innermost first. They keep adding into the same sums."""
    found, covered = [], 1
    for depth in reversed(range(len(store.loops))):
        # Further out, a loop may only be using the same scratch buffer for its next tile.
        if store.target.strides[depth] == 0 and covered < work.case["k"]:
            found.append(depth)
            covered *= store.loops[depth].extent
    return found


def sums_inside(store, depth):
    """The depths of the loops inside that one which move from one sum to another."""
    return [n for n in range(depth + 1, len(store.loops)) if store.target.strides[n] != 0]


def has_vector_loop(store):
    return store.on_vectors or any(loop.kind == "vectorized" for loop in store.loops)


def vectorized(work):
    if not mostly(multiply_adds(work), has_vector_loop):
        return "No loop around the multiply-add is vectorized yet."
    return None


def has_tile(work, store):
    in_a, in_b = operand(store, A).strides, operand(store, B).strides
    for depth in steps(work, store):
        tile = sums_inside(store, depth)
        has_rows = any(in_a[n] != 0 for n in tile)
        has_columns = any(in_b[n] != 0 for n in tile)
        if has_rows and has_columns and math.prod(store.loops[n].extent for n in tile) <= MAX_TILE:
            return True
    return False


def tiled(work):
    if not mostly(multiply_adds(work), lambda store: has_tile(work, store)):
        return (
            f"There is no tile of up to {MAX_TILE} sums inside the loop over k.\n"
            "Split i and j, and move the inner part of each inside k."
        )
    return None


def packed(work):
    """In a panel, a tile's columns lie side by side, and the rows lie closer together than B's."""
    store = max(multiply_adds(work), key=lambda store: store.runs)
    panel = operand(store, B)
    if not panel.is_scratch:
        return f"The multiply-add reads straight from {panel.buffer}. Copy it into panels first."
    k = steps(work, store)[0]
    if panel.strides[k] == 0:  # it holds one row, which may come from a panel
        copy = next(s for s in work.lowered().stores if s.loads and s.target.buffer == panel.buffer)
        store, panel = copy, operand(copy, B)
        if not panel.is_scratch or panel.strides[k] == 0:
            return "B is copied again at each step of k. Pack a whole panel, outside the tiles."
    if abs(panel.strides[k] or 0) >= work.case["n"]:
        return (
            "The copy of B has the same long rows as B.\n"
            "Make it a panel at a time with compute_at, or change its layout."
        )
    columns = [panel.strides[n] for n in sums_inside(store, k) if panel.strides[n] != 0]
    if columns and 1 not in columns:
        return "In the copy of B, a tile's columns do not lie side by side. Make j its last axis."
    return None


def parallel(work):
    if not mostly(multiply_adds(work), lambda store: store.in_parallel):
        return "No loop around the multiply-add is parallel yet."
    return None


def unguarded(work):
    if vectorized(work):
        return "There are no vectors yet, so there is nothing to keep whole at the edges."
    if not mostly(multiply_adds(work), lambda store: store.on_vectors):
        return (
            f"At {work.case['m']} × {work.case['n']}, TVM makes the vectorized loop a plain loop "
            "again, as it does when a guard tests each lane.\nPad that axis to whole tiles."
        )
    return None


def when_wide(title, test):
    return Requirement(title, 1, lambda work: None if work.case["n"] < WIDE else test(work))


SPEC = Spec(
    format=1,
    kind="program",
    order=1,
    title="A matmul as fast as NumPy's",
    statement="""
`fast_matmul(m, n, k)` returns a Schedule, or a program, over `A[m, k]`, `B[k, n]` and `C[m, n]`,
with `C = A @ B`. Schedule it yourself: `mk.recipes`, DLight and MetaSchedule are not allowed. It
must be right at every size from 1 up, and wherever `n` is at least 256:

- the multiply-add is vectorized;
- a tile of rows and columns, of at most 512 sums, sits inside the loop over `k`;
- it reads `B` from packed panels: copies of a few columns, whose short rows lie one after another;
- a loop around it is parallel;
- no guard stands on its vector lanes, even where the tile does not divide `n`.

Each of these earns a point, and so does having a block's axis for each loop. Once the values are
right, the check also times your schedule beside `np.matmul`. That ratio is for you to raise, and
never changes your score.
""",
    hints=[
        "Split `i` by 4 and `j` by `2 * cpu.lanes`. Reorder to panel, strip, `k`, row, column. "
        "Unroll the row, and vectorize the column.",
        '`pack = sch.cache_read("C", 1, "global")` and `sch.compute_at(pack, panel)` pack a panel. '
        "Call `parallel` before `decompose_reduction`.",
        'Where the tile does not divide `n`, start with `sch.pad_einsum("C", [1, columns, 1])`. '
        'Its block `"B_pad"` takes the place of `pack`, and `"C_pad"` goes under the strip, with '
        "`reverse_compute_at`. "
        "Where the tile does divide `n`, it makes no blocks.",
        "At size 1, `compute_at` drops loops unless you pass `preserve_unit_loops=True`. "
        'For speed at a ragged `m`: `sch.annotate(strip, "pragma_loop_partition_hint", 1)`.',
    ],
    cases=[
        {"m": 32, "n": 512, "k": 24},
        {"m": 37, "n": 301, "k": 19},
        {"m": 3, "n": 5, "k": 9001},
        {"m": 1, "n": 1, "k": 1},
    ],
    inputs=lambda m, n, k: [(m, k), (k, n)],
    reference=np.matmul,
    value_points=4,
    declaration_points=1,
    requirements=[
        when_wide("The multiply-add is vectorized", vectorized),
        when_wide("A register tile", tiled),
        when_wide("B is packed", packed),
        when_wide("All cores", parallel),
        when_wide("Whole vectors at a ragged edge", unguarded),
    ],
    allows=["mk.ops"],
    forbids=["tvm.s_tir.dlight", "tvm.s_tir.meta_schedule"],
    timed={"m": 600, "n": 1000, "k": 500},
)
