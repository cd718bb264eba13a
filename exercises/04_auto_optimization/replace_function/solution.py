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
    name = max(names, key=lambda name: tvm.s_tir.analysis.estimate_tir_flops(mod[name].body))
    result = mod.clone()
    result[name] = pretend_to_tune(mod[name]).mod["main"]
    return result
