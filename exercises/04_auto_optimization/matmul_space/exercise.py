import numpy as np
from tvm import s_tir, te

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import finished_loops, loops_over, reduction, shared_loops, writers

LIMITS = (4, 16)  # rows, columns


def draws(m, n, seed, **_):
    """The tiles that this seed gives, whichever loop is sampled first."""
    X = te.placeholder((m, n))
    program = te.create_prim_func([X, te.compute((m, n), lambda i, j: X[i, j], name="copy")])
    for order in ((0, 1), (1, 0)):
        sch = s_tir.Schedule(program, seed=seed)
        loops = sch.get_loops("copy")
        drawn = {axis: sch.sample_perfect_tile(loops[axis], 2, LIMITS[axis]) for axis in order}
        yield tuple(int(sch.get(drawn[axis][1])) for axis in (0, 1))


def inside_the_sum(work):
    """The product's loops inside k: the tile."""
    product = reduction(work.nest)
    around = work.nest.loops_around(product)
    return around[around.index(loops_over(work.nest, product, 2)[-1]) + 1 :]


def tile_of(work):
    product, inside = reduction(work.nest), inside_the_sum(work)
    sides = (loops_over(work.nest, product, axis) for axis in (0, 1))
    return tuple(int(np.prod([loop.extent for loop in side if loop in inside])) for side in sides)


def samples(work):
    count = work.trace.count("SamplePerfectTile")
    return None if count == 2 else f"It should sample two tilings, but samples {count}."


def tiles_as_drawn(work):
    drawn = list(draws(**work.case))
    if (tile := tile_of(work)) not in drawn:
        return (
            "The tile inside loop k is {} × {}, but this seed draws {} × {}.\n"
            "Split by the sampled factors, and check their limits and the order of the loops."
        ).format(*tile, *drawn[0])
    return None


def tiles_in_order(work):
    nest, product = work.nest, reduction(work.nest)
    rows, columns, steps = (nest.loops_of(axis) for axis in nest.axes(product))
    inside = inside_the_sum(work)
    outside = [loop for loop in (*rows, *columns, *steps) if loop not in inside]
    order = [loop for loop in dict.fromkeys(outside) if loop.extent != 1]
    if order != sorted(order, key=lambda loop: loop.depth):
        return "The loops around the tile should be i_0, j_0 and k, in that order."
    return None


def vectorized(work):
    inside = inside_the_sum(work)
    if not inside or inside[-1].kind != "vectorized":
        return "The tile's inner loop is not vectorized yet."
    if inside[-1] in loops_over(work.nest, reduction(work.nest), 0):
        return f"Loop {inside[-1].name} runs down a column. Make j_1 innermost, and vectorize that."
    return None


def relu_follows_each_tile(work):
    output = next(buffer for buffer in work.nest.buffers if buffer.role == "output")
    product, relu = reduction(work.nest), writers(work.nest, output.name)[-1]
    own = [loop.extent for loop in work.nest.loops_around(relu) if loop.id not in product.around]
    if not set(relu.around) & set(product.around) or np.prod(own) != np.prod(tile_of(work)):
        return "Block C should be computed for one tile at a time, at the outer part of j."
    if not set(shared_loops(work.nest, product, relu)) <= set(finished_loops(work.nest, product)):
        return "Block C runs inside the loop over k, before its tile is finished."
    return None


SPEC = Spec(
    format=1,
    kind="program",
    order=1,
    title="A search space",
    statement="""
`matmul_space(m, n, k, seed)` returns one sample from a space of schedules for a matmul, `"Y"`, and
a ReLU, `"C"`. The starter makes the program and a seeded Schedule. Write the space:

- sample a tiling of `i` into two loops, with an inner factor of at most 4, and one of `j`, with an
  inner factor of at most 16;
- order the product's loops `i_0, j_0, k, i_1, j_1`;
- compute `C` for each tile, as soon as the tile is finished;
- vectorize `j_1`.

It is tried with several sizes and seeds, and each sample has to be right.
""",
    hints=[
        "`sch.sample_perfect_tile(i, n=2, max_innermost_factor=4)` gives the factors for a split.",
        "A tile is finished when its loop over `k` ends. The loop just outside that is `j_0`.",
        '`sch.reverse_compute_at("C", j_0)`, and then `sch.vectorize(j_1)`.',
    ],
    # At these seeds, a limit of half or twice the right one draws another tile in some case.
    cases=[
        {"m": 16, "n": 64, "k": 8, "seed": 1009353913},
        {"m": 24, "n": 48, "k": 5, "seed": 271828182},
        {"m": 18, "n": 60, "k": 7, "seed": 1414213562},
    ],
    inputs=lambda m, n, k, seed: [(m, k), (k, n)],
    reference=lambda a, b: np.maximum(a @ b, 0),
    requirements=[
        Requirement("Two tilings are sampled", 0, samples),
        Requirement("The tile is the sampled one", 3, tiles_as_drawn),
        Requirement("The outer loops are in order", 1, tiles_in_order),
        Requirement("C follows each tile", 2, relu_follows_each_tile),
        Requirement("The inner loop is vectorized", 1, vectorized),
    ],
)
