# Expected: input-modified
def relu_numpy(x):
    x[x < 0] = 0
    return x
