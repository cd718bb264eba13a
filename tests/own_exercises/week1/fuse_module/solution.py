import tvm


def fuse_module(mod):
    sch = tvm.s_tir.Schedule(mod)
    sch.compute_inline("B")
    return sch.mod
