import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import loops_over, reduction


def tile_of(work):
    """The rows and columns that the loops inside k cover."""
    product = reduction(work.nest)
    around = work.nest.loops_around(product)
    inside = around[around.index(loops_over(work.nest, product, 2)[-1]) + 1 :]
    sides = (loops_over(work.nest, product, axis) for axis in (0, 1))
    return tuple(int(np.prod([loop.extent for loop in side if loop in inside])) for side in sides)


def needs(rows, columns):
    return rows * columns + rows + columns


def loads(rows, columns, m, n, k, **_):
    return (m // rows) * (n // columns) * k * (rows + columns)


def sampled(work):
    if "SamplePerfectTile" not in work.trace:
        return "This Schedule was not sampled. Return one from draw_tiling."
    return None


def fits(work):
    (rows, columns), registers = tile_of(work), work.case["registers"]
    if needs(rows, columns) > registers:
        return (
            f"A tile of {rows} × {columns} needs {needs(rows, columns)} registers, "
            f"but there are {registers}."
        )
    return None


def fewest_loads(work):
    if complaint := fits(work):
        return complaint
    case, tile = work.case, tile_of(work)
    rows, columns = ([d for d in range(1, case[x] + 1) if case[x] % d == 0] for x in "mn")
    fitting = [(r, c) for r in rows for c in columns if needs(r, c) <= case["registers"]]
    best = min(loads(*each, **case) for each in fitting)
    if tile not in fitting or loads(*tile, **case) > best:
        return (
            f"A tile of {tile[0]} × {tile[1]} makes {loads(*tile, **case):,} loads, "
            f"but one that fits makes only {best:,}."
        )
    return None


SPEC = Spec(
    format=1,
    kind="program",
    order=2,
    title="A search with a cost model",
    statement="""
Times are noisy, so this search goes by a cost model of our own. A matmul keeps a tile of `C`,
`rows` by `columns`, in registers. For each `k` it loads `rows` values of `A` and `columns` of `B`.

- The tile *fits* if `rows * columns + rows + columns` is at most `registers`.
- Its *cost* is the number of loads in the whole matmul. Work out that formula yourself.

The starter's `draw_tiling(program, seed)` gives a sampled Schedule, with its `rows` and `columns`.
Complete `tile_search`, so that it returns the cheapest sample that fits. The seeds from 1 to 150
are enough to meet every tile.
""",
    hints=[
        "There are `(m // rows) * (n // columns)` tiles, and each runs through all of `k`.",
        "The largest tile that fits is not always the cheapest. A square one reuses more.",
        "Keep the samples that fit, and take `min` by `(rows + columns) / (rows * columns)`.",
    ],
    cases=[
        {"m": 6, "n": 8, "k": 4, "registers": 26},  # 2 × 8 is the largest, and 3 × 4 the cheapest
        {"m": 15, "n": 14, "k": 3, "registers": 31},  # the cheapest needs every register
    ],
    inputs=lambda m, n, k, registers: [(m, k), (k, n)],
    reference=np.matmul,
    requirements=[
        Requirement("The Schedule is a sample", 0, sampled),
        Requirement("The tile fits", 2, fits),
        Requirement("No tile that fits is cheaper", 4, fewest_loads),
    ],
)
