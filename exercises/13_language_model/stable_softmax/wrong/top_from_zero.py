# The largest is never below 0, so a row near -1000 gives 0 / 0.
# Expected: wrong-result
from tvm import te


def stable_softmax(rows, columns):
    X = te.placeholder((rows, columns), "float32", name="X")
    j, k = te.reduce_axis((0, columns), name="j"), te.reduce_axis((0, columns), name="k")
    top = te.compute((rows,), lambda r: te.max(X[r, j], axis=j), name="top")
    E = te.compute((rows, columns), lambda r, c: te.exp(X[r, c] - te.max(top[r], 0.0)), name="E")
    total = te.compute((rows,), lambda r: te.sum(E[r, k], axis=k), name="total")
    Y = te.compute((rows, columns), lambda r, c: E[r, c] / total[r], name="Y")
    return [X, Y]
