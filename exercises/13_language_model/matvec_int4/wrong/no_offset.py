# The high four bits keep their 8.
# Expected: wrong-result
from tvm import te

import mlckit as mk


def matvec_int4(n, k):
    X = te.placeholder((1, k), "float32", name="X")
    W = te.placeholder((n // 16, k // 2, 16), "uint8", name="W")
    S = te.placeholder((n // 16, k // 32, 16), "float16", name="S")
    p = te.reduce_axis((0, k // 2), name="p")

    def tile(b, c):
        byte = W[b, p, c].astype("int32")
        low, high = ((byte & 15) - 8).astype("float32"), (byte >> 4).astype("float32")
        both = X[0, 2 * p] * low + X[0, 2 * p + 1] * high
        return te.sum(both * S[b, p // 16, c].astype("float32"), axis=p)

    tiles = te.compute((n // 16, 16), tile, name="tiles")
    Y = te.compute((1, n), lambda t, i: tiles[i // 16, i % 16], name="Y")
    sch = mk.schedule([X, W, S, Y])
    b, c, along = sch.get_loops("tiles")
    group, step = sch.split(along, [None, 16])  # so that a scale is loaded once
    sch.reorder(b, group, step, c)
    sch.parallel(b)
    sch.vectorize(c)
    sch.decompose_reduction("tiles", group)
    return sch
