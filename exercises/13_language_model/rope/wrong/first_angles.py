# Every token gets the first one's angles.
# Expected: wrong-result
from tvm import te


def rope(tokens, heads, dim):
    X = te.placeholder((tokens, heads, dim), "float32", name="X")
    Cos = te.placeholder((tokens, dim // 2), "float32", name="Cos")
    Sin = te.placeholder((tokens, dim // 2), "float32", name="Sin")
    half = dim // 2

    def turned(t, h, d):
        partner = te.if_then_else(d < half, -X[t, h, d + half], X[t, h, d - half])
        return X[t, h, d] * Cos[0, d % half] + partner * Sin[0, d % half]

    Y = te.compute((tokens, heads, dim), turned, name="Y")
    return [X, Cos, Sin, Y]
