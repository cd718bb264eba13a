# Every sample that fits beats infinity, so the last one wins.
# Expected: requirement
# Says: one that fits makes only
import random

from tvm import te

import mlckit as mk


def draw_tiling(program, seed):
    # TVM's first draw is nearly the same for all small seeds, so spread them out.
    sch = mk.schedule(program, seed=random.Random(seed).randrange(1, 2**30))
    i, j, k = sch.get_loops("C")
    i_0, i_1 = sch.split(i, factors=sch.sample_perfect_tile(i, n=2, max_innermost_factor=16))
    j_0, j_1 = sch.split(j, factors=sch.sample_perfect_tile(j, n=2, max_innermost_factor=16))
    sch.reorder(i_0, j_0, k, i_1, j_1)
    return sch, int(sch.get(i_1).extent), int(sch.get(j_1).extent)


def tile_search(m, n, k, registers):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")
    program = te.create_prim_func([A, B, C])
    best, least = None, float("inf")
    for seed in range(1, 151):
        sch, rows, columns = draw_tiling(program, seed)
        cost = (m // rows) * (n // columns) * k * (rows + columns)
        if rows * columns + rows + columns <= registers and cost < least:
            best = sch
    return best
