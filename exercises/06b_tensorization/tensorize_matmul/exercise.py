from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import writers


def start(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((n, k), name="B")
    r = te.reduce_axis((0, k), name="k")
    return [A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[j, r], axis=r), name="C")]


def accumulator(work):
    return next((buffer for buffer in work.nest.buffers if buffer.scope == "global.acc"), None)


def has_accumulator(work):
    if accumulator(work) is None:
        return 'No buffer has the scope "global.acc" yet. Use cache_write.'
    return None


def one_tile_at_a_time(work):
    if complaint := has_accumulator(work):
        return complaint
    product = writers(work.nest, accumulator(work).name)[-1]
    copy = writers(work.nest, "C")[-1]
    held = 1
    for loop in work.nest.loops_around(copy):
        held *= 1 if loop.id in product.around else loop.extent
    if held != 8:
        return f"The accumulator is emptied {held} elements at a time, but the unit's holds 2 × 4."
    return None


def tensorized(work):
    return None if "Tensorize" in work.trace else "The schedule does not call tensorize yet."


SPEC = Spec(
    format=1,
    kind="schedule",
    order=2,
    title="Tensorize for another unit",
    statement="""
`tensorize_matmul(sch)` is given a schedule of `C = A @ B.T`, with one block, `"C"`. Make it run on
the intrinsic `"dot_unit"`, which the starter registers. This unit is not the lesson's: read its
description for the size of its tile, and for the memory that each operand must be in.

Its accumulator has room for one tile, so each tile must be copied out as soon as its sum is
complete. The schedule is tried at several sizes, which the tile always divides.
""",
    hints=[
        "The description's loops give the three split factors, and their order.",
        "Only `Acc` has a special scope, so there is one `cache_write` and no `cache_read`.",
        'After `blockize`: `sch.reverse_compute_at(sch.cache_write(tile, 0, "global.acc"), j_0)`.',
        'End with `sch.decompose_reduction(tile, k_0)` and `sch.tensorize(tile, "dot_unit")`.',
    ],
    cases=[{"m": 16, "n": 16, "k": 16}, {"m": 6, "n": 12, "k": 24}],
    start=start,
    reference=lambda a, b: a @ b.T,
    requirements=[
        Requirement("The sum is kept in the accumulator", 2, has_accumulator),
        Requirement("The accumulator holds one tile", 2, one_tile_at_a_time),
        Requirement("The product is tensorized", 4, tensorized),
    ],
)
