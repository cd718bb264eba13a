"""Lazy and unusual answers to the exercises on loops, blocks and schedules."""

import numpy as np
import pytest
import tvm
from cpu_answers import Answers, check_marks
from other_answers import from_starter, tile
from tvm import te, topi
from tvm.script import tirx as T

import mlckit as mk

answer = Answers()


@answer("loop_matvec")
def over_lists(a, x, out):
    for i, row in enumerate(a.tolist()):
        out[i] = sum(left * right for left, right in zip(row, x.tolist(), strict=True))


@answer("loop_matvec")
def down_the_columns(a, x, out):
    for i in range(len(out)):
        out[i] = 0
    for column, scale in zip(a.T, x, strict=True):
        for i, element in enumerate(column):
            out[i] += element * scale


@answer("loop_matvec", ["One element"], "np.matmul does the looping")
def a_whole_product_for_each_element(a, x, out):
    for i, j in np.ndindex(a.shape):
        out[i] = a[i] @ x + 0 * a[i, j]


@answer("loop_matvec", ["values"], "may not use numpy.sum")
def summed_by_numpy(a, x, out):
    for i in range(len(a)):
        out[i] = np.sum([a[i, j] * x[j] for j in range(len(x))])


@answer("vector_add")
def backwards_in_fours(n):
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((n,)), Y: T.Buffer((n,)), Z: T.Buffer((n,))):
        for outer, inner in T.grid((n + 3) // 4, 4):
            with T.sblock("sum"):
                v = T.axis.spatial(n, outer * 4 + inner)
                T.where(outer * 4 + inner < n)
                Z[n - 1 - v] = Y[n - 1 - v] + X[n - 1 - v]

    return main


@answer("vector_add", ["Axes"], "C[i] = A[i] + B[i]")
def the_loop_inside_the_block(n):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((n,)), B: T.Buffer((n,)), C: T.Buffer((n,))):
        with T.sblock("C"):
            _unused = T.axis.spatial(1, 0)
            for i in range(n):
                C[i] = A[i] + B[i]

    return main


@answer("vector_add", ["Axes"], "T.axis.spatial")
def an_opaque_axis(n):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((n,)), B: T.Buffer((n,)), C: T.Buffer((n,))):
        for i in range(n):
            with T.sblock("C"):
                vi = T.axis.opaque(n, i)
                C[vi] = A[vi] + B[vi]

    return main


@answer("vector_add", ["values"], "may not use tvm.te")
def not_in_tvmscript(n):
    A, B = te.placeholder((n,)), te.placeholder((n,))
    return [A, B, te.compute((n,), lambda i: A[i] + B[i])]


@answer("broadcast_add")
@answer("broadcast_add_te", ["values"], "may not use tvm.topi")
def whole_tensors_added(m, n):
    A, B = te.placeholder((m, n)), te.placeholder((n,))
    return [A, B, A + B]


@answer("broadcast_add_te")
def spread_first(m, n):
    A, B = te.placeholder((m, n)), te.placeholder((n,))
    rows = te.compute((m, n), lambda *at: B[at[1]])
    return te.create_prim_func([A, B, te.compute((m, n), lambda *at: rows(*at) + A(*at))])


@answer("conv2d")
@answer("conv2d_te", ["values"], "may not use tvm.topi")
def topis_convolution(n, ci, h, w, co, k):
    A, W = te.placeholder((n, ci, h, w)), te.placeholder((co, ci, k, k))
    return [A, W, topi.nn.conv2d_nchw(A, W, 1, 0, 1)]


@answer("conv2d")
@answer("conv2d_te")
def windows_written_out(n, ci, h, w, co, k):
    A, W = te.placeholder((n, ci, h, w)), te.placeholder((co, ci, k, k))
    q = te.reduce_axis((0, ci))

    def pixel(b, o, y, x):
        terms = (A[b, q, y + dy, x + dx] * W[o, q, dy, dx] for dy, dx in np.ndindex(k, k))
        return te.sum(sum(terms), axis=q)

    return [A, W, te.compute((n, co, h - k + 1, w - k + 1), pixel)]


@answer("conv2d", ["Axes"], "declares no axis")
def no_reduce_axes(n, ci, h, w, co, k):
    rows, columns = h - k + 1, w - k + 1

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((n, ci, h, w)), W: T.Buffer((co, ci, k, k)), C: T.Buffer((n, co, rows, columns))
    ):
        for b, o, y, x in T.grid(n, co, rows, columns):
            with T.sblock("C"):
                vb, vo, vy, vx = T.axis.remap("SSSS", [b, o, y, x])
                C[vb, vo, vy, vx] = 0.0
                for q, dy, dx in T.grid(ci, k, k):
                    C[vb, vo, vy, vx] += A[vb, q, vy + dy, vx + dx] * W[vo, q, dy, dx]

    return main


@answer("bmm_relu", ["Axes"], "Y[p, i, j] = ")
def only_the_relu_in_a_block(b, m, n, k):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((b, m, k)), B: T.Buffer((b, k, n)), C: T.Buffer((b, m, n))):
        Y = T.sblock_alloc_buffer((b, m, n))
        for p, i, j in T.grid(b, m, n):
            Y[p, i, j] = 0.0
            for r in range(k):
                Y[p, i, j] += A[p, i, r] * B[p, r, j]
        for p, i, j in T.grid(b, m, n):
            with T.sblock("C"):
                vp, vi, vj = T.axis.remap("SSS", [p, i, j])
                C[vp, vi, vj] = T.max(Y[vp, vi, vj], 0.0)

    return main


@answer("bmm_relu")
def sums_in_the_output(b, m, n, k):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((b, m, k)), B: T.Buffer((b, k, n)), C: T.Buffer((b, m, n))):
        for p, i, j in T.grid(b, m, n):
            for r in range(k):
                with T.sblock("sum"):
                    vp, vi, vj, vr = T.axis.remap("SSSR", [p, i, j, r])
                    with T.init():
                        C[vp, vi, vj] = 0.0
                    C[vp, vi, vj] += A[vp, vi, vr] * B[vp, vr, vj]
            with T.sblock("relu"):
                vp, vi, vj = T.axis.remap("SSS", [p, i, j])
                C[vp, vi, vj] = T.max(C[vp, vi, vj], 0.0)

    return main


@answer("bmm_relu_te", how="a choice")
@answer("bmm_relu_te", ["values"], "may not use tvm.topi", how="topi")
@answer("bmm_relu_te", ["values"], "", how="float16")
def batched(b, m, n, k, how):
    A, B, r = te.placeholder((b, m, k)), te.placeholder((b, k, n)), te.reduce_axis((0, k))
    if how == "topi":
        return [A, B, topi.nn.relu(topi.nn.batch_matmul(A, B, transpose_b=False))]
    dtype = "float16" if how == "float16" else "float32"
    Y = te.compute((b, m, n), lambda p, i, j: te.sum((A[p, i, r] * B[p, r, j]).astype(dtype), r))
    C = te.compute(Y.shape, lambda *at: te.if_then_else(Y(*at) > 0, Y(*at).astype("float32"), 0.0))
    return [A, B, C]


@answer("vector_add_schedule")
def three_parts_and_two_fused(sch):
    first, second, lanes = sch.split(sch.get_loops("C")[0], [2, None, 16])
    sch.parallel(sch.fuse(first, second))
    sch.vectorize(lanes)


@answer("vector_add_schedule", ["parallel"], "not parallel")
def a_parallel_loop_of_one(sch):
    once, _, lanes = sch.split(sch.get_loops("C")[0], [1, None, 16])
    sch.parallel(once)
    sch.vectorize(lanes)


@answer("bmm_relu_schedule", how="batch and rows fused")
@answer("bmm_relu_schedule", ["batch", "C is vectorized"], "not parallel", how="the wrong loops")
def batched_schedule(sch, how):
    n, i, j, k = sch.get_loops("Y")
    j_0, j_1 = sch.split(j, [None, 8])
    k_0, k_1 = sch.split(k, [None, 4])
    sch.reorder(k_0, k_1, j_1)
    sch.reverse_compute_at("C", j_0)
    if how == "the wrong loops":
        sch.parallel(i)
        sch.vectorize(sch.split(sch.get_loops("C")[-1], [8, 1])[1])
    else:
        sch.parallel(sch.fuse(n, i))
        sch.vectorize(sch.get_loops("C")[-1])
    sch.unroll(k_1)
    sch.vectorize(j_1)
    sch.decompose_reduction("Y", k_0)


def matmul_relu(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    Y = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="Y")
    return A, B, Y, te.compute((m, n), lambda i, j: te.max(Y[i, j], 0), name="C")


@answer("matmul_space", how="init split off")
@answer("matmul_space", ["order"], "i_0, j_0 and k", how="columns outermost")
@answer("matmul_space", ["sampled one"], "this seed draws", how="no limit on i")
@answer("matmul_space", ["sampled one"], "this seed draws", how="no limit on j")
def space(m, n, k, seed, how):
    A, B, _, C = matmul_relu(m, n, k)
    sch = mk.schedule([A, B, C], seed=seed)
    i, j, k = sch.get_loops("Y")
    i_0, i_1 = sch.split(i, sch.sample_perfect_tile(i, 2, 16 if how == "no limit on i" else 4))
    j_0, j_1 = sch.split(j, sch.sample_perfect_tile(j, 2, 64 if how == "no limit on j" else 16))
    outer = [j_0, i_0] if how == "columns outermost" else [i_0, j_0]
    sch.reorder(*outer, k, i_1, j_1)
    sch.reverse_compute_at("C", outer[1])
    sch.vectorize(j_1)
    sch.decompose_reduction("Y", k)
    return sch


@answer("tile_search", how="most reuse")
@answer("tile_search", ["cheaper"], "2 × 8 makes", how="largest")
@answer("tile_search", ["cheaper"], "makes only", how="a register to spare")
def search(m, n, k, registers, how):
    A, B, r = te.placeholder((m, k)), te.placeholder((k, n)), te.reduce_axis((0, k))
    program = [A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], r), "C")]
    draw, program = from_starter("tile_search", "draw_tiling"), te.create_prim_func(program)
    room = registers - 1 if how == "a register to spare" else registers
    drawn = (draw(program, seed) for seed in range(1, 151))
    fitting = {(r, c): sch for sch, r, c in drawn if r * c + r + c <= room}
    if how == "largest":
        return fitting[max(fitting, key=np.prod)]
    return fitting[max(fitting, key=lambda sides: np.prod(sides) / sum(sides))]


@answer("blockize_tiles")
def a_block_for_each_row_too(sch):
    _, _, k_0, i_1, j_1, _ = tile(sch, "C", 4, 8, 2)
    sch.decompose_reduction("C", k_0)
    sch.blockize(j_1)
    sch.blockize(i_1)


@answer("blockize_tiles", ["4 × 8 × 2"], "8 × 2, but should cover")
def a_row_of_the_tile(sch):
    _, _, k_0, _, j_1, _ = tile(sch, "C", 4, 8, 2)
    sch.decompose_reduction(sch.blockize(j_1), k_0)


@T.prim_func(s_tir=True)
def plain_loops(
    L: T.Buffer((2, 8), offset_factor=1),
    R: T.Buffer((4, 8), offset_factor=1),
    Acc: T.Buffer((2, 4), scope="global.acc", offset_factor=1),
):
    with T.sblock("root"):
        T.reads(Acc[0:2, 0:4], L[0:2, 0:8], R[0:4, 0:8])
        T.writes(Acc[0:2, 0:4])
        for i, j, k in T.grid(2, 4, 8):
            Acc[i, j] += L[i, k] * R[j, k]


@answer("tensorize_matmul", how="by columns, in parallel")
@answer("tensorize_matmul", ["tensorized"], "does not run on", how="a unit of its own")
def on_a_unit(sch, how):
    description, unit = from_starter("tensorize_matmul", "dot_description"), "dot_unit"
    if how == "a unit of its own":
        unit = "tests.plain_loops"
        tvm.s_tir.TensorIntrin.register(unit, description, plain_loops, override=True)
    i_0, j_0, k_0, i_1, *_ = tile(sch, "C", 2, 4, 8)
    sch.reorder(j_0, i_0)
    sch.reverse_compute_at(sch.cache_write("C", 0, "global.acc"), i_0)
    sch.parallel(j_0)
    sch.decompose_reduction("C", k_0)
    sch.tensorize(i_1, unit)


@answer("fused_dense_operator", how="sums in a cache")
@answer("fused_dense_operator", ["Each row"], "More than one row", how="two rows at a time")
@answer("fused_dense_operator", ["parallel"], "No parallel loop", how="only the product parallel")
def dense(m, n, k, how):
    X, W, Bias = te.placeholder((m, k)), te.placeholder((n, k)), te.placeholder((n,))
    sch = mk.schedule([X, W, Bias, topi.nn.relu(topi.matmul(X, W, transp_b=True) + Bias)])
    sch.compute_inline("T_add")
    rows = sch.get_loops("compute")[0]
    if how == "two rows at a time":
        rows = sch.split(rows, [None, 2])[0]
    sch.compute_at("T_matmul", rows)
    sch.set_scope("T_matmul", 0, "local")
    sch.parallel(sch.get_loops("T_matmul")[1] if "only" in how else rows)
    return sch


@answer("pool_operator", error=ValueError)
@answer("pool_operator", ["Refuses"], "Raise a ValueError", error=AssertionError)
def topis_pooling(n, c, h, w, size, error):
    if size < 1 or h % size or w % size:
        raise error(f"{size} does not divide {h} and {w}.")
    A = te.placeholder((n, c, h, w))
    return [A, topi.nn.pool2d(A, (size, size), (size, size), (1, 1), (0, 0, 0, 0), "avg")]


@pytest.mark.slow
@pytest.mark.parametrize("entry", answer)
def test_an_answer_loses_only_what_it_misses(entry):
    check_marks(*entry)
