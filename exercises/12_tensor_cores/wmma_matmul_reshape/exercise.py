import math

from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import idle_threads, other_patch
from mlckit.grading.budgets import AUTO_SCHEDULERS, ONE_KERNEL, coalesced, on_tensor_cores
from mlckit.grading.structure import buffer_named, in_shared_memory


def start(m, n, k, tile):
    A, B = te.placeholder((m, k), "float16", "A"), te.placeholder((k, n), "float16", "B")
    r = te.reduce_axis((0, k), name="k")

    def product(ti, tj, y, x):
        a, b = A[ti * tile + y, r], B[r, tj * tile + x]
        return te.sum(a.astype("float32") * b.astype("float32"), axis=r)

    Tiles = te.compute((m // tile, n // tile, tile, tile), product, name="Tiles")
    C = te.compute((m, n), lambda i, j: Tiles[i // tile, j // tile, i % tile, j % tile], name="C")
    return te.create_prim_func([A, B, C])


def one_tile_a_block(work):
    nest, case = work.nest, work.case
    if not any(buffer_named(nest, name).dtype == "float32" for name in in_shared_memory(nest)):
        return 'The tiles are not in shared memory yet. Use set_scope("Tiles", 0, "shared").'
    blocks, tiles = math.prod(work.launches[0].grid), case["m"] * case["n"] // case["tile"] ** 2
    if blocks != tiles:
        return (
            f"The kernel has {blocks} blocks, but there are {tiles} tiles.\n"
            "Split both loops of C by the width of a tile, and bind both outer parts to blocks."
        )
    return other_patch(work, (case["tile"], case["tile"]))


def a_warp_a_piece(work):
    threads, warps = math.prod(work.launches[0].block), (work.case["tile"] // 16) ** 2
    if threads != 32 * warps:
        return (
            f"A block has {threads} threads, but its {warps} pieces need {32 * warps}.\n"
            "Fuse the two loops over the pieces, and bind the result to threadIdx.y."
        )
    needed = work.case["m"] * work.case["n"] * work.case["k"] // 16**3
    if (made := sum(launch.tensor_products for launch in work.launches)) > needed:
        return (
            f"Each piece is computed {made // needed} times.\n"
            "Bind the loop over the pieces to threadIdx.y, so that each warp takes only its own."
        )
    if (workers := work.activities[0].workers_a_block) < threads:
        return (
            f"Only {workers} of a block's {threads} threads compute anything.\n"
            "Bind the loop over the pieces to threadIdx.y, so that each warp takes one."
        )
    return None


def copied_out_together(work):
    threads = math.prod(work.launches[0].grid + work.launches[0].block)
    along_rows = coalesced("Coalesced", points=0, verbs=["writes"])
    return along_rows.test(work) or idle_threads(work, "output", threads)


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=3,
    title="A tensor-core product and a reshape in one kernel",
    statement="""
Block `"Tiles"` stores a product as square tiles, from float16 with sums in float32. Block `"C"`
copies them out to a plain matrix. Make the two one kernel, as at the end of lesson 10. But here a
tile is 32 or 48 wide, so it has several *pieces* of 16 × 16, the size that tensor cores take.

- Each GPU block makes one tile, and keeps it in shared memory.
- It has one warp for each piece, which computes that piece with the intrinsics of `mk.wmma`.
- All of its threads then copy the tile out to `C`, with neighbouring threads along a row.

The starter reads the tile's width from the program. `k` is a multiple of 16.

Write the schedule yourself: dlight and MetaSchedule are not allowed.
""",
    hints=[
        'Split the loops of `"C"` by `tile`, and bind the outer two to blocks. Then '
        '`compute_at("Tiles", j_0)` and `set_scope("Tiles", 0, "shared")`.',
        'Split the last three loops of `"Tiles"` by 16, and put the outer parts first. `blockize` '
        "the inner three. Fuse the two loops over pieces, and bind that to `threadIdx.y`.",
        "Attach the loads at `k_0`, and the store at the loop over warps. The store's intrinsic is "
        '`mk.wmma.store("shared")`.',
        'The copy must use the same threads. Fuse the two inner loops of `"C"`, split by '
        "`[None, warps, 32]`, and bind the last two parts to `threadIdx.y` and `threadIdx.x`.",
    ],
    cases=[{"m": 64, "n": 96, "k": 48, "tile": 32}, {"m": 96, "n": 96, "k": 32, "tile": 48}],
    start=start,
    reference=lambda a, b: a.astype("float32") @ b.astype("float32"),
    value_points=1,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        ONE_KERNEL,
        on_tensor_cores(lambda m, n, k, tile: m * n * k, points=4),
        Requirement("Each block keeps one tile in shared memory", 2, one_tile_a_block),
        Requirement("A warp for each piece", 2, a_warp_a_piece),
        Requirement("All threads store to C, coalesced", 1, copied_out_together),
    ],
)
