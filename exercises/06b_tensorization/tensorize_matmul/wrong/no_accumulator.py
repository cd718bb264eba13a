# The description wants its output in a special scope.
# Expected: error
# Says: sch.tensorize
import tvm
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def dot_description(
    L: T.Buffer((2, 8), "float32", offset_factor=1),
    R: T.Buffer((4, 8), "float32", offset_factor=1),
    Acc: T.Buffer((2, 4), "float32", scope="global.acc", offset_factor=1),
):
    with T.sblock("root"):
        T.reads(Acc[0:2, 0:4], L[0:2, 0:8], R[0:4, 0:8])
        T.writes(Acc[0:2, 0:4])
        for i, j, k in T.grid(2, 4, 8):
            with T.sblock("update"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                Acc[vi, vj] = Acc[vi, vj] + L[vi, vk] * R[vj, vk]


@T.prim_func(s_tir=True)
def dot_implementation(
    L: T.Buffer((2, 8), "float32", offset_factor=1),
    R: T.Buffer((4, 8), "float32", offset_factor=1),
    Acc: T.Buffer((2, 4), "float32", scope="global.acc", offset_factor=1),
):
    with T.sblock("root"):
        T.reads(Acc[0:2, 0:4], L[0:2, 0:8], R[0:4, 0:8])
        T.writes(Acc[0:2, 0:4])
        for i, j in T.grid(2, 4):
            for k in T.unroll(8):
                Acc[i, j] = Acc[i, j] + L[i, k] * R[j, k]


tvm.s_tir.TensorIntrin.register("dot_unit", dot_description, dot_implementation, override=True)


def tensorize_matmul(sch):
    i, j, k = sch.get_loops("C")
    i_0, i_1 = sch.split(i, factors=[None, 2])
    j_0, j_1 = sch.split(j, factors=[None, 4])
    k_0, k_1 = sch.split(k, factors=[None, 8])
    sch.reorder(i_0, j_0, k_0, i_1, j_1, k_1)
    tile = sch.blockize(i_1)
    sch.decompose_reduction(tile, k_0)
    sch.tensorize(tile, "dot_unit")
