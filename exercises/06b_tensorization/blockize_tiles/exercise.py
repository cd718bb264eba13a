import numpy as np
from tvm import te

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import reduction

TILE = (4, 8, 2)


def start(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    return [A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")]


def tile_block(work):
    """The block around the one that multiplies, if there is one."""
    inner = reduction(work.nest)
    above = work.nest.rows[: work.nest.rows.index(inner)]
    for block in reversed(work.nest.blocks):
        if block in above:
            between = above[above.index(block) + 1 :]
            if all(row.depth > block.depth for row in (*between, inner)):
                return block
    return None


def has_tile_block(work):
    if tile_block(work) is None:
        return "No block holds a tile of the product yet. Blockize a loop."
    return None


def counts_tiles(work, block):
    """Whether a block has an instance for each tile. There may be more blocks inside it."""
    tiles = [work.case[size] // side for size, side in zip("mnk", TILE, strict=True)]
    return [axis.extent for axis in work.nest.axes(block)] == tiles


def tile_size(work):
    if complaint := has_tile_block(work):
        return complaint
    sizes = tuple(axis.extent for axis in work.nest.axes(reduction(work.nest)))
    if sizes != TILE and not any(counts_tiles(work, block) for block in work.nest.blocks):
        found, wanted = (" × ".join(map(str, tile)) for tile in (sizes, TILE))
        return f"One instance of the new block covers {found}, but should cover {wanted}."
    return None


def only_adds(work):
    if not any(block.has_init for block in work.nest.blocks):
        return None
    who = "The tile's block still zeroes its tile" if tile_block(work) else "C still zeroes itself"
    return f"{who}. Split the init off."


SPEC = Spec(
    format=1,
    kind="schedule",
    order=1,
    title="A block of tiles",
    statement="""
`blockize_tiles(sch)` is given a schedule of a matmul, with one block, `"C"`. Get it ready for a
unit that adds the product of a 4 × 2 tile and a 2 × 8 tile to a 4 × 8 tile:

- one instance of a new block covers 4 values of `i`, 8 of `j` and 2 of `k`;
- that block only adds. The zeroing has a block of its own.

It is tried at several sizes, which the tile always divides.
""",
    hints=[
        "Split all three loops, and reorder them so that the three inner parts are innermost.",
        "`blockize` takes the *outermost* of the loops that belong in the tile.",
        "`tile = sch.blockize(i_1)`, and then `sch.decompose_reduction(tile, k_0)`.",
    ],
    cases=[{"m": 16, "n": 16, "k": 16}, {"m": 8, "n": 24, "k": 6}],
    start=start,
    reference=np.matmul,
    requirements=[
        Requirement("A block holds a tile", 2, has_tile_block),
        Requirement("The tile is 4 × 8 × 2", 2, tile_size),
        Requirement("The init is split off", 2, only_adds),
    ],
)
