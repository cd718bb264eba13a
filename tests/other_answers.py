"""Answers that the solutions do not resemble: right ones written another way, and near misses."""

from functools import partial

import tvm
from tvm import relax, te, topi
from tvm.script import tirx as T

import mlckit as mk

ANSWERS = []


def answer(exercise, loses=(), says="", **options):
    """Register an answer, a word from the title of each requirement that it misses, and advice."""

    def register(function):
        name = "-".join([function.__name__, *(f"{k}={v}" for k, v in options.items())])
        ANSWERS.append((exercise, name, partial(function, **options), loses, says))
        return function

    return register


def bind(sch, **loops):
    for axis, loop in loops.items():
        sch.bind(loop, f"{'block' if axis[0] == 'b' else 'thread'}Idx.{axis[1]}")


def tile(sch, block, *factors):
    """Split a block's first loops, and put all the outer parts first."""
    loops = sch.get_loops(block)
    parts = [sch.split(loop, [None, n]) for loop, n in zip(loops, factors, strict=False)]
    outer, inner = zip(*parts, strict=True)
    sch.reorder(*outer, *inner)
    return *outer, *inner


def from_starter(exercise, name):
    return mk.exercise(exercise).source.answer("starter.py").__globals__[name]


@answer("vector_add_schedule")
def cached_add(sch):
    sch.cache_write("C", 0, "global")
    outer, inner = tile(sch, "C", 16)
    sch.vectorize(inner)
    sch.parallel(outer)


@answer("mend_schedule", order=(1, 2, 0), at=0, parallel=1)
@answer("mend_schedule", ["follows"], factors=(None, 2), at=1)
@answer("mend_schedule", ["parallel"], "one iteration", parallel=2)
def mended(sch, factors=(None, 1), order=(0, 1, 2), at=2, parallel=0):
    i, j, _ = sch.get_loops("Y")
    *loops, lanes = i, *sch.split(j, [*factors, 8])
    sch.reorder(*(loops[n] for n in order))
    sch.vectorize(lanes)
    sch.reverse_compute_at("C", loops[at])
    sch.parallel(loops[parallel])


def layer(m, n, steps):
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType((m, n), "float32"))
    w = relax.Var("w", relax.TensorType((n, n), "float32"))
    with builder.function("main", [x, w]):
        with builder.dataflow():
            result = builder.emit_output(steps(builder, x, w))
        builder.emit_func_output(result)
    return builder.get()


@answer("library_layer", ["library"])
def library_call_unused(m, n):
    def steps(builder, x, w):
        builder.emit(relax.call_dps_packed("numpy.matmul", (x, w), x.ty))
        return builder.emit_te(topi.nn.relu, builder.emit(relax.op.matmul(x, w)))

    return layer(m, n, steps)


@answer("residual_block", ["Three"], "comes from 1")
def one_function_and_two_unused(m, n):
    def steps(builder, x, w):
        builder.emit_te(topi.nn.relu, builder.emit_te(topi.matmul, x, w))
        return builder.emit_te(lambda x, w: topi.add(x, topi.nn.relu(topi.matmul(x, w))), x, w)

    return layer(m, n, steps)


@answer("schedule_in_model", ["vectorized"], "outer part", how="outer part")
@answer("schedule_in_model", ["unchanged"], '"scores"', how="reorders scores")
def hidden_layer(mod, how):
    sch = mk.schedule(mod, func="hidden")
    _, j, k = sch.get_loops("Y")
    lanes = sch.split(j, [8, None])[0] if how == "outer part" else sch.split(j, [None, 8])[1]
    sch.reorder(k, lanes)
    sch.vectorize(lanes)
    if how == "reorders scores":
        sch.work_on("scores")
        sch.reorder(*sch.get_loops("Y")[::-1])
    return sch.mod


@answer("matmul_space", how="j first")
@answer("matmul_space", ["vectorized"], "down a column", how="rows innermost")
@answer("matmul_space", ["follows"], "before its tile", how="inside k")
def space(m, n, k, seed, how):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    Y = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="Y")
    C = te.compute((m, n), lambda i, j: te.max(Y[i, j], 0), name="C")
    sch = mk.schedule([A, B, C], seed=seed)
    i, j, k = sch.get_loops("Y")
    j_0, j_1 = sch.split(j, sch.sample_perfect_tile(j, 2, 16))
    i_0, i_1 = sch.split(i, sch.sample_perfect_tile(i, 2, 4))
    inner = [j_1, i_1] if how == "rows innermost" else [i_1, j_1]
    sch.reorder(i_0, j_0, k, *inner)
    sch.vectorize(inner[-1])
    sch.reverse_compute_at("C", k if how == "inside k" else j_0)
    return sch


@answer("replace_function", ["tuned"], how="only vectorized")
@answer("replace_function", ["alone"], how="others reordered")
def replaced(mod, how):
    names = ["first", "second", "third"]
    names.sort(key=lambda name: tvm.s_tir.analysis.estimate_tir_flops(mod[name].body))
    sch = mk.schedule(mod, func=names[-1 if how == "only vectorized" else 0])
    _, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    if how == "only vectorized":
        sch.vectorize(j)
        return sch.mod
    result = sch.mod.clone()
    tune = from_starter("replace_function", "pretend_to_tune")
    result[names[-1]] = tune(mod[names[-1]]).mod["main"]
    return result


@answer("gpu_vector_add", ["128"], factors=[None, 1, 256])
@answer("gpu_vector_add", ["One thread"], "2 iterations", factors=[32, 2, 128])
def add(sch, factors):
    block, _, thread = sch.split(sch.get_loops("C")[0], factors)
    bind(sch, bx=block, tx=thread)


@answer("gpu_window_sum", ["local"], "global memory", keep=None)
@answer("gpu_window_sum", ["local"], "shared memory", keep="shared")
@answer("gpu_window_sum", ["128"], threads=64)
@answer("gpu_window_sum", ["128", "loads"], "not pass through shared", threads=1, fetch=None)
@answer("gpu_window_sum", ["loads"], "few threads", fetch=(128, 136))
def window(sch, threads=128, keep="local", fetch=()):
    block, thread = tile(sch, "S", threads)
    bind(sch, bx=block, tx=thread)
    if keep:
        sch.reverse_compute_at(sch.cache_write("S", 0, keep), thread)
    if fetch is not None:
        copy = sch.cache_read("S", 0, "shared")
        sch.compute_at(copy, thread)
        parts = sch.split(sch.get_loops(copy)[-1], list(fetch) or [None, threads])
        bind(sch, tx=parts[0 if fetch else 1])


@answer("gpu_transpose", bound="yx")
@answer("gpu_transpose", ["read once"], "on threadIdx.y", bound=" x")
@answer("gpu_transpose", ["coalesced", "read once"], "1,024 times", bound="  ")
@answer("gpu_transpose", ["coalesced"], "neighbouring elements of A", bound="xy")
def transpose(sch, bound):
    i_0, j_0, i_1, j_1 = tile(sch, "B", 32, 32)
    bind(sch, by=i_0, bx=j_0, ty=i_1, tx=j_1)
    fetch = sch.cache_read("B", 0, "shared")
    sch.compute_at(fetch, j_1)
    loops = zip(bound, sch.get_loops(fetch)[-2:], strict=True)
    bind(sch, **{f"t{axis}": loop for axis, loop in loops if axis != " "})
    sch.storage_align(fetch, 0, axis=0, factor=32, offset=1)


@answer("gpu_transpose")
def transposed_on_the_way_out(sch):
    i_0, j_0, i_1, _ = tile(sch, "B", 32, 32)
    store = sch.cache_write("B", 0, "shared")
    sch.reverse_compute_at(store, j_0)
    bind(sch, bx=sch.fuse(i_0, j_0), tx=i_1)
    bind(sch, tx=sch.get_loops(store)[-1])
    sch.storage_align("B", 0, axis=0, factor=32, offset=1)


@answer("gpu_row_sum", rows=2, threads=16)
@answer("gpu_row_sum", rows=1, threads=128)
@answer("gpu_row_sum", ["coalesced"], "of X", rows=2, threads=4)
def row_sum(sch, rows, threads):
    i_0, _, i_1, k_1 = tile(sch, "S", rows, threads)
    sch.reorder(i_1, sch.get_loops("S")[1])
    bind(sch, bx=i_0, ty=i_1, tx=k_1)


@answer("gpu_row_sum", ["stored once"], "of S is stored")
def rows_through_shared_memory(sch):
    block, k_0, thread, _ = tile(sch, "S", 8, 8)
    sch.reorder(thread, k_0)
    bind(sch, bx=block, tx=thread)
    fetch = sch.cache_read("S", 0, "shared")
    sch.compute_at(fetch, k_0)
    bind(sch, tx=sch.get_loops(fetch)[-1])


@answer("gpu_matmul", scope="shared.dyn")  # which lowering merges into one buffer
@answer("gpu_matmul", ["stored once"], "of C is stored", keep=None)
@answer("gpu_matmul", ["shared load"], "sums are in C_shared", keep="shared")
@answer("gpu_matmul", ["global load"], "of B into shared", operands=[0])
@answer("gpu_matmul", ["global load"], "on threadIdx.x", together=False)
def matmul(sch, keep="local", operands=(0, 1), together=True, scope="shared"):
    i, j, k = sch.get_loops("C")
    (i_0, i_1, i_2), (j_0, j_1, j_2) = (sch.split(loop, [None, 8, 4]) for loop in (i, j))
    k_0, k_1 = sch.split(k, [None, 2])
    sch.reorder(i_0, j_0, i_1, j_1, k_0, k_1, i_2, j_2)
    thread = sch.fuse(i_1, j_1)
    bind(sch, by=i_0, bx=j_0, tx=thread)
    if keep:
        sch.reverse_compute_at(sch.cache_write("C", 0, keep), thread)
    for operand in operands:
        fetch = sch.cache_read("C", operand, scope)
        sch.compute_at(fetch, k_0)
        if together:
            bind(sch, tx=sch.fuse(*sch.get_loops(fetch)[-2:]))
        sch.compute_at(sch.cache_read("C", operand, "local"), k_1)


@answer("blockize_tiles")
def init_split_off_first(sch):
    _, _, k_0, i_1, *_ = tile(sch, "C", 4, 8, 2)
    sch.decompose_reduction("C", k_0)
    sch.blockize(i_1)


@answer("tensorize_matmul", ["one tile"], "Block C_init", zero_at=0)
@answer("tensorize_matmul", ["one tile"], "at a time", order=(2, 0, 1), zero_at=2)
@answer("tensorize_matmul", ["values"], "decompose_reduction", zero_at=None)
def tensorized(sch, order=(0, 1, 2), zero_at=2):
    from_starter("tensorize_matmul", "dot_description")  # which registers the unit
    loops = tile(sch, "C", 2, 4, 8)
    sch.reorder(*(loops[n] for n in order))
    block = sch.blockize(loops[3])
    sch.reverse_compute_at(sch.cache_write(block, 0, "global.acc"), loops[1])
    if zero_at is not None:
        sch.decompose_reduction(block, loops[zero_at])
    sch.tensorize(block, "dot_unit")


@answer("tensorize_matmul", ["kept", "one tile", "tensorized"], "decompose_reduction")
def an_input_in_the_accumulator(sch):
    sch.cache_read("C", 0, "global.acc")


@answer("fuse_add_relu", ["fused"], '"Primitive"')
def fused_without_the_attribute(mod):
    mod = mk.exercise("fuse_add_relu").solution(mod)
    return tvm.IRModule({name: f.without_attr("Primitive") for name, f in mod.functions_items()})


@answer("lower_elementwise", ["values", "hidden"], "may not use tvm.relax.transform.LegalizeOps")
def lowered_by_tvm(mod):
    keep = {f"relax.{name}": lambda builder, call: call for name in ("matmul", "tanh")}
    return relax.transform.LegalizeOps(keep)(mod)


@answer("fused_dense_operator", how="by elements")
@answer("fused_dense_operator", ["Each row"], "outside the loop over rows", how="by columns")
@answer("fused_dense_operator", ["scratch"], "Remove T_add", how="not inlined")
def dense(m, n, k, how):
    X, W, Bias = te.placeholder((m, k)), te.placeholder((n, k)), te.placeholder((n,))
    sch = mk.schedule([X, W, Bias, topi.nn.relu(topi.add(topi.nn.dense(X, W), Bias))])
    loops = sch.get_loops("T_matmul_NT")[:2][:: -1 if how == "by columns" else 1]
    sch.reorder(*loops)
    if how == "not inlined":
        sch.reverse_compute_at("T_add", loops[1])
    else:
        sch.reverse_compute_inline("compute")
    sch.reverse_compute_at("compute" if how == "not inlined" else "T_add", loops[1])
    sch.parallel(loops[0])
    return sch


@answer("matmul_strategy", ["Vectors", "Parallel"], "[21, 16]")
def rows_only_at_16(mod):
    def rows(sch):
        sch.parallel(sch.get_loops("T_matmul_NN")[0])

    strategy = mk.Strategy("matmul").add("rows", topi.nn.matmul, rows, when=lambda a, b: a[0] == 16)
    return relax.transform.LegalizeOps({"relax.matmul": strategy.legalizer()})(mod)


@answer("per_thread_scan", how="fetched")
@answer("per_thread_scan", ["local"], "S_shared is in shared", how="shared")
@answer("per_thread_scan", ["local"], "of Out is stored", how="in the output")
def scan_as_a_sum(rows, columns, how):
    X, t = te.placeholder((rows, columns)), te.reduce_axis((0, rows))
    if how == "in the output":
        sch = mk.schedule([X, te.compute((columns,), lambda c: te.sum(17 * X[t, c], t), "Out")])
        bind(sch, **dict(zip(["bx", "tx"], tile(sch, "Out", 32), strict=True)))
        return sch
    S = te.compute((columns,), lambda c: te.sum(X[t, c], t), "S")
    sch = mk.schedule([X, te.compute((columns,), lambda c: 17 * S[c], "Out")])
    block, thread = tile(sch, "S", 32)
    sch.reverse_compute_at("Out", thread)
    sch.set_scope("S", 0, "shared" if how == "shared" else "local")
    bind(sch, bx=block, tx=thread)
    if how == "fetched":
        fetch = sch.cache_read("S", 0, "shared")
        sch.compute_at(fetch, thread)
        bind(sch, tx=sch.get_loops(fetch)[-1])
    return sch


@answer("per_thread_scan", ["values"], "T.reads of its inputs", bound="scan")
@answer("per_thread_scan", ["values"], "will not move it", bound="Out")
def scan_that_reads_itself(rows, columns, bound):
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((rows, columns), "float32"), Out: T.Buffer((columns,), "float32")):
        S = T.sblock_alloc_buffer((rows, columns))
        for c in range(columns):
            with T.sblock("scan"):
                vc = T.axis.spatial(columns, c)
                S[0, vc] = X[0, vc]
                for t in range(1, rows):
                    S[t, vc] = S[t - 1, vc] + X[t, vc]
        for c in range(columns):
            with T.sblock("Out"):
                vc = T.axis.spatial(columns, c)
                Out[vc] = 17 * S[rows - 1, vc]

    sch = mk.schedule(main)
    block, thread = tile(sch, bound, 32)
    bind(sch, bx=block, tx=thread)
    return sch


@answer("fused_matmul_reshape", how="padded, with A fetched")
@answer("fused_matmul_reshape", ["twice"], "2 times", how="half shared, from registers")
@answer("fused_matmul_reshape", ["One tile"], "not in shared", how="local, with A fetched")
def tiles(sch, how):
    size = sch.get(sch.get_loops("Tiles")[2]).extent.value
    i_0, j_0, i_1, j_1 = tile(sch, "C", size, size)
    sch.compute_at("Tiles", j_1 if "local" in how else j_0)
    sch.set_scope("Tiles", 0, "local" if "local" in how else "shared")
    bind(sch, by=i_0, bx=j_0, tx=j_1)
    *_, y, x, k = sch.get_loops("Tiles")
    if "half" in how:
        half, rows = sch.split(i_1, [2, None])
        bind(sch, tz=half, ty=rows)
        bind(sch, ty=sch.split(y, [2, None])[1], tx=x)
        for operand in (0, 1):
            sch.compute_at(sch.cache_read("Tiles", operand, "local"), k)
        sch.reverse_compute_at(sch.cache_write("Tiles", 0, "local"), x)
        return
    bind(sch, ty=i_1)
    if "padded" in how:
        bind(sch, ty=y, tx=x)
        sch.storage_align("Tiles", 0, axis=2, factor=size, offset=1)
        sch.reverse_compute_at(sch.cache_write("Tiles", 0, "local"), x)
    fetch = sch.cache_read("Tiles", 0, "shared")
    sch.compute_at(fetch, j_0)
    rows, steps = sch.get_loops(fetch)[-2:]
    bind(sch, ty=rows, tx=sch.split(steps, [None, size])[1])


@answer("fast_matmul")
def as_the_hints_say(m, n, k):
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k))
    sch = mk.schedule([A, B, te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], r), "C")])
    columns = 2 * mk.processor().lanes
    if n % columns:
        sch.pad_einsum("C", [1, columns, 1])
    strip, panel, row, column = tile(sch, "C", 4, columns)
    step = sch.get_loops("C")[-1]
    sch.reorder(panel, strip, step, row, column)
    sch.unroll(row)
    sch.vectorize(column)
    pack = "B_pad" if n % columns else sch.cache_read("C", 1, "global")
    sch.compute_at(pack, panel, preserve_unit_loops=True)
    if n % columns:
        sch.reverse_compute_at("C_pad", strip, preserve_unit_loops=True)
    sch.parallel(panel)
    sch.decompose_reduction("C", step)
    return sch
