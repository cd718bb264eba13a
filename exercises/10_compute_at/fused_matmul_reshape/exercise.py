import numpy as np
from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.activity import executed, other_patch
from mlckit.grading.budgets import AUTO_SCHEDULERS, BUSY_WARPS, ONE_KERNEL, times
from mlckit.grading.structure import (
    copies_of,
    in_shared_memory,
    shared_loops,
    writers,
)


def start(m, n, k, tile):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    Tiles = te.compute(
        (m // tile, n // tile, tile, tile),
        lambda ti, tj, y, x: te.sum(A[ti * tile + y, r] * B[r, tj * tile + x], axis=r),
        name="Tiles",
    )
    C = te.compute((m, n), lambda i, j: Tiles[i // tile, j // tile, i % tile, j % tile], name="C")
    return te.create_prim_func([A, B, C])


def one_tile_in_shared_memory(work):
    nest, tile = work.nest, work.case["tile"]
    tiles = in_shared_memory(nest) - copies_of(nest, "A") - copies_of(nest, "B")
    if not tiles:
        return 'The tiles are not in shared memory yet. Use set_scope("Tiles", 0, "shared").'
    if len(tiles) > 1:
        return f"A block keeps its tile in {' and '.join(sorted(tiles))}, but one copy is enough."
    # It is filled and emptied in each iteration of these loops, and a block's threads share it.
    loops = shared_loops(nest, writers(nest, min(tiles))[0], writers(nest, "C")[-1])
    iterations = np.prod([loop.extent for loop in loops if "threadIdx" not in (loop.thread or "")])
    if iterations * tile**2 != work.case["m"] * work.case["n"]:
        floats = work.launches[0].shared_bytes // 4
        return (
            f"A block keeps {floats:,} floats in shared memory, but one tile is {tile**2}.\n"
            "Attach Tiles to the loop of C in which one iteration needs one tile."
        )
    return other_patch(work, (tile, tile))


def computed_once(work):
    made = executed(work, "multiply")
    needed = work.case["m"] * work.case["n"] * work.case["k"]
    if made > needed:
        return (
            f"Each product is computed {times(made, needed)}: {made:,}, for {needed:,}.\n"
            "Let a block compute only its own tile, and bind that tile's loops to its threads."
        )
    return None


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=2,
    title="A matmul and a reshape in one kernel",
    statement="""
Block `"Tiles"` stores a product as square tiles, such as `[98, 16, 8, 8]`. Block `"C"` copies them
out to a plain matrix, such as `[784, 128]`. Make the two one kernel, in which each GPU block makes
exactly one of those tiles and keeps it in shared memory, and no product is computed twice. At least
32 threads in each block share its products.

The tile is not always 8 wide. The starter reads its width from the program.

Write the schedule yourself: dlight and MetaSchedule are not allowed.
""",
    hints=[
        "Tile the consumer first, so that one iteration of its outer loops needs exactly one tile.",
        '`compute_at` the inner of those two loops, then `set_scope("Tiles", 0, "shared")`.',
        "Bind the tile's two loops to threads in *both* blocks, or every thread computes it all.",
    ],
    cases=[{"m": 784, "n": 128, "k": 32, "tile": 8}, {"m": 48, "n": 80, "k": 10, "tile": 16}],
    start=start,
    reference=np.matmul,
    value_points=2,
    forbids=AUTO_SCHEDULERS,
    requirements=[
        ONE_KERNEL,
        BUSY_WARPS,
        Requirement("One tile in shared memory", 3, one_tile_in_shared_memory),
        Requirement("No product is computed twice", 3, computed_once),
    ],
)
