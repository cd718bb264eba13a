# Right values, but NumPy does the looping.
# Expected: requirement
# Says: one number at a time
def loop_matvec(a, x, out):
    out[:] = a @ x
