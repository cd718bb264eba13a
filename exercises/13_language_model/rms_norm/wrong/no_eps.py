# eps is left out.
# Expected: wrong-result
from tvm import te


def rms_norm(tokens, width, eps):
    X = te.placeholder((tokens, width), "float32", name="X")
    G = te.placeholder((width,), "float32", name="G")
    k = te.reduce_axis((0, width), name="k")
    squares = te.compute((tokens,), lambda t: te.sum(X[t, k] * X[t, k], axis=k), name="squares")
    root = te.compute((tokens,), lambda t: te.sqrt(squares[t] / width), name="root")
    Y = te.compute((tokens, width), lambda t, i: X[t, i] / root[t] * G[i], name="Y")
    return [X, G, Y]
