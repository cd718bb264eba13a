# The sum starts from whatever out held.
# Expected: unwritten-output
# Says: set it to 0 first
def loop_matvec(a, x, out):
    m, n = a.shape
    for i in range(m):
        for j in range(n):
            out[i] += a[i, j] * x[j]
