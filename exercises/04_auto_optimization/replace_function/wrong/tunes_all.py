# There was time for only one.
# Expected: requirement
# Says: should be left as it was
import tvm


def pretend_to_tune(func):
    sch = tvm.s_tir.Schedule(func)
    i, j, k = sch.get_loops("C")
    i_0, i_1 = sch.split(i, factors=[None, 4])
    j_0, j_1 = sch.split(j, factors=[None, 8])
    sch.reorder(i_0, j_0, k, i_1, j_1)
    sch.vectorize(j_1)
    sch.decompose_reduction("C", k)
    return sch


def replace_function(mod):
    names = ["first", "second", "third"]
    result = mod.clone()
    for name in names:
        result[name] = pretend_to_tune(mod[name]).mod["main"]
    return result
