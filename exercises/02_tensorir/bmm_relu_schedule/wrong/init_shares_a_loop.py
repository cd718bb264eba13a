# Without reorder, the init shares the inner part of j with the update.
# Expected: requirement
# Says: use reorder
def bmm_relu_schedule(sch):
    n, _, j, k = sch.get_loops("Y")
    j_0, _ = sch.split(j, factors=[None, 8])
    k_0, k_1 = sch.split(k, factors=[None, 4])
    sch.reverse_compute_at("C", j_0)
    sch.parallel(n)
    sch.unroll(k_1)
    sch.vectorize(sch.get_loops("C")[-1])
    sch.decompose_reduction("Y", k_0)
