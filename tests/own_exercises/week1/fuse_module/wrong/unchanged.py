# Expected: requirement
def fuse_module(mod):
    return mod
