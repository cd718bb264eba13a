def relu_numpy(x):
    return x * (x > 0)
