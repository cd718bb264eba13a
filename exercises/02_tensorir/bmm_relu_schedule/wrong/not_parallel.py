# One step is missing.
# Expected: requirement
# Says: The batch loop is not parallel yet
def bmm_relu_schedule(sch):
    n, _, j, k = sch.get_loops("Y")
    j_0, j_1 = sch.split(j, factors=[None, 8])
    k_0, k_1 = sch.split(k, factors=[None, 4])
    sch.reorder(j_0, k_0, k_1, j_1)
    sch.reverse_compute_at("C", j_0)
    sch.unroll(k_1)
    sch.vectorize(sch.get_loops("C")[-1])
    init = sch.decompose_reduction("Y", k_0)
    sch.vectorize(sch.get_loops(init)[-1])
