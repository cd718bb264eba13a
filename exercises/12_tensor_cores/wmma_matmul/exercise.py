from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import executed
from mlckit.grading.budgets import (
    AUTO_SCHEDULERS,
    ONE_KERNEL,
    by_buffer,
    on_tensor_cores,
    once_each,
    traffic,
)


def start(m, n, k):
    A, B = te.placeholder((m, k), "float16", "A"), te.placeholder((k, n), "float16", "B")
    r = te.reduce_axis((0, k), name="k")

    def product(i, j):
        return te.sum(A[i, r].astype("float32") * B[r, j].astype("float32"), axis=r)

    return [A, B, te.compute((m, n), product, name="C")]


def loads_serve_twice(work):
    most = work.case["m"] * work.case["n"] * work.case["k"] // 16
    operands = {buffer.name for buffer in work.nest.buffers if buffer.dtype == "float16"}
    for space in ("global", "shared"):
        rows = [row for row in traffic(work, space, "reads").values() if row.buffer in operands]
        if (count := sum(row.elements for row in rows)) > most:
            return (
                f"There are {count:,} loads from {space} memory ({by_buffer(rows)}); "
                f"the goal is at most {most:,}.\n"
                "Give each warp 2 × 2 tiles. Put their loops, and the loads, in the loop over k."
            )
    return None


def four_tiles_a_warp(work):
    needed = work.case["m"] * work.case["n"] // 32**2
    if not executed(work, "tvm_mma_sync"):
        return "No warp has tiles of sums in fragments yet."
    if (warps := work.activities[0].workers // 32) != needed:
        return (
            f"The product has {needed} groups of 2 × 2 tiles, but {warps} warps work on it.\n"
            "Split i and j by [None, 2, 16], and bind both outer parts."
        )
    return None


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=2,
    title="A matmul by tensorize",
    statement="""
`wmma_matmul(sch)` is given a schedule of `C = A @ B`, from float16 with sums in float32. Its one
block is `"C"`. Put the product on tensor cores, with the intrinsics of `mk.wmma`.

In the lesson, a warp has one tile of sums, and loads two fragments for each product. Do better:
give each warp **2 × 2 tiles**, so that four loads serve four products. That makes `m * n * k / 16`
loads of `A` and `B` in all, and no more may come from either global or shared memory. You need no
shared memory. Store each element of `C` once. All three sizes are multiples of 32.

Write the schedule yourself: dlight and MetaSchedule are not allowed.
""",
    hints=[
        "Split `i` and `j` by `[None, 2, 16]`, and `k` by `[None, 16]`. The order is "
        "`i_0, j_0, k_0, i_1, j_1, i_2, j_2, k_1`. Then `blockize(i_2)`, and bind `i_0` and `j_0`.",
        "Attach both loads at `k_0`, and the store at `j_0`. Each copy is then larger than a tile.",
        "An intrinsic copies exactly 16 × 16. Split each copy's last two loops by `[None, 16]`, "
        "put the two outer parts first, and tensorize at the third loop of the four.",
        "`decompose_reduction(tile, k_0)` returns the block for `mk.wmma.fill()`. Do that after "
        "the binding and the copies, and tensorize last.",
    ],
    cases=[{"m": 64, "n": 64, "k": 64}, {"m": 32, "n": 96, "k": 32}],
    start=start,
    reference=lambda a, b: a.astype("float32") @ b.astype("float32"),
    value_points=1,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        ONE_KERNEL,
        on_tensor_cores(lambda m, n, k: m * n * k, points=4),
        Requirement("At most m × n × k / 16 loads of A and B", 3, loads_serve_twice),
        Requirement("Each warp has 2 × 2 tiles", 1, four_tiles_a_warp),
        once_each(
            "output",
            "Each element of C is stored once",
            points=1,
            advice="Keep the sums in fragments, and store them after the loop over k.",
        ),
    ],
)
