from tvm import relax, topi

import mlckit as mk


def matmul_strategy(mod):
    def rows(sch):
        sch.parallel(sch.get_loops("T_matmul_NN")[0])

    def vectors(sch):
        _, j, k = sch.get_loops("T_matmul_NN")
        j_0, j_1 = sch.split(j, factors=[None, 8])
        sch.reorder(k, j_0, j_1)
        sch.vectorize(j_1)

    strategy = mk.Strategy("matmul")
    ...  # TODO: add both implementations, and return the legalized module
