# x is indexed by the row.
# Expected: wrong-result
def loop_matvec(a, x, out):
    m, n = a.shape
    for i in range(m):
        out[i] = 0
        for j in range(n):
            out[i] += a[i, j] * x[i]
