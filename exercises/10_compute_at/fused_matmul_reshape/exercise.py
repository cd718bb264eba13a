import numpy as np
from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.budgets import ONE_KERNEL, WHOLE_WARPS, at_most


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
    floats, wanted = work.launches[0].shared_bytes // 4, work.case["tile"] ** 2
    if floats != wanted:
        return f"A block keeps {floats:,} floats in shared memory, but one tile is {wanted}."
    return None


SPEC = Spec(
    format=1,
    kind="schedule",
    gpu=True,
    order=2,
    title="A matmul and a reshape in one kernel",
    statement="""
Block `"Tiles"` stores a product as square tiles, such as `[98, 16, 8, 8]`. Block `"C"` copies them
out to a plain matrix, such as `[784, 128]`. Make the two one kernel, in which each GPU block keeps
exactly one tile in shared memory, and no product is computed twice.
Use at least 32 threads a block.

The tile is not always 8 wide. The starter reads its width from the program.
""",
    hints=[
        "Tile the consumer first, so that one turn of its outer loops needs exactly one tile.",
        '`compute_at` the inner of those two loops, then `set_scope("Tiles", 0, "shared")`.',
        "Bind the tile's two loops to threads in *both* blocks, or every thread computes it all.",
    ],
    cases=[{"m": 784, "n": 128, "k": 32, "tile": 8}, {"m": 48, "n": 80, "k": 10, "tile": 16}],
    start=start,
    reference=np.matmul,
    value_points=2,
    requirements=[
        ONE_KERNEL,
        WHOLE_WARPS,
        Requirement("One tile in shared memory", 3, one_tile_in_shared_memory),
        at_most(
            "global_loads",
            lambda m, n, k, tile: 2 * m * n * k,
            "No product is computed twice",
            points=3,
            advice="Let the block's threads share the work on the tile.",
        ),
    ],
)
