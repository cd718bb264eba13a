"""Lazy and unusual answers to the exercises on a language model's kernels."""

import pytest
from cpu_answers import Answers, check_marks
from tvm import te, tirx, topi
from tvm.script import tirx as T

import mlckit as mk

answer = Answers()


@answer("rms_norm", how="the mean summed")
@answer("rms_norm", ["values"], how="float16")
@answer("rms_norm", ["values"], "may not use tvm.topi.nn", how="topi")
def norm(tokens, width, eps, how):
    X, G, k = te.placeholder((tokens, width)), te.placeholder((width,)), te.reduce_axis((0, width))
    if how == "topi":
        return [X, G, topi.nn.rms_norm(X, G, [1], eps)]
    dtype = "float16" if how == "float16" else "float32"
    mean = te.compute((tokens,), lambda t: te.sum((X[t, k] * X[t, k] / width).astype(dtype), k))
    return [X, G, X * G * topi.expand_dims(topi.rsqrt(mean.astype("float32") + eps), 1)]


@answer("rope", how="two halves joined")
@answer("rope", ["values"], "may not use mk.ops", how="the kit's")
def rotated(tokens, heads, dim, how):
    if how == "the kit's":
        return mk.ops.rope(tokens, heads, dim)
    X = te.placeholder((tokens, heads, dim))
    Cos, Sin = (te.placeholder((tokens, dim // 2), name=name) for name in ("Cos", "Sin"))
    a, b = topi.split(X, 2, axis=2)
    cos, sin = topi.expand_dims(Cos, 1), topi.expand_dims(Sin, 1)
    return [X, Cos, Sin, topi.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)]


@answer("stable_softmax", how="one over a sum")
@answer("stable_softmax", ["values"], how="float64")
@answer("stable_softmax", ["values"], "may not use tvm.topi.nn", how="topi")
def softmax(rows, columns, how):
    X, k = te.placeholder((rows, columns)), te.reduce_axis((0, columns))
    if how == "topi":
        return [X, topi.nn.softmax(X)]
    if how == "float64":
        E = topi.exp(X.astype("float64"))
        return [X, (E / topi.sum(E, 1, keepdims=True)).astype("float32")]
    sums = te.compute(X.shape, lambda r, c: te.sum(te.exp(te.min(X[r, k] - X[r, c], 80.0)), k))
    return [X, te.compute(X.shape, lambda r, c: 1 / sums[r, c])]


def attention(tokens, heads, kv_heads, dim, room, passes=1):
    """Attention on tiles of `room` keys. With `passes=0`, one tile has to hold them all."""
    sharing = heads // kv_heads

    @T.prim_func(s_tir=True)
    def main(q: T.handle, k: T.handle, v: T.handle, o: T.handle):
        n = T.int32()
        Q = T.match_buffer(q, (tokens, heads, dim))
        K = T.match_buffer(k, (n, kv_heads, dim))
        V = T.match_buffer(v, (n, kv_heads, dim))
        O = T.match_buffer(o, (tokens, heads, dim))
        for t, h in T.grid(tokens, heads):
            scores = T.alloc_buffer((room,))
            state = T.alloc_buffer((3,))  # the largest score, the one before it, and the total
            state[0] = T.min_value("float32")
            state[2] = 0.0
            for d in range(dim):
                O[t, h, d] = 0.0
            if passes == 2:
                for j in range(n - tokens + t + 1):
                    scores[0] = 0.0
                    for d in range(dim):
                        scores[0] += Q[t, h, d] * K[j, h // sharing, d] / dim**0.5
                    state[0] = T.max(state[0], scores[0])
            for part in range((n - tokens + t + room) // room if passes > 0 else 1):
                state[1] = state[0]
                for j in range(T.min(room if passes > 0 else n, n - tokens + t + 1 - part * room)):
                    scores[j] = 0.0
                    for d in range(dim):
                        scores[j] += Q[t, h, d] * K[part * room + j, h // sharing, d] / dim**0.5
                    state[0] = T.max(state[0], scores[j])
                state[2] *= T.exp(state[1] - state[0])
                for d in range(dim):
                    O[t, h, d] *= T.exp(state[1] - state[0])
                for j in range(T.min(room if passes > 0 else n, n - tokens + t + 1 - part * room)):
                    state[2] += T.exp(scores[j] - state[0])
                    for d in range(dim):
                        weight = T.exp(scores[j] - state[0])
                        O[t, h, d] += weight * V[part * room + j, h // sharing, d]
            for d in range(dim):
                O[t, h, d] /= state[2]

    return main


answer("flash_attention", room=128)(attention)
answer("flash_attention", ["values"], "has shape (128,)", room=128, passes=0)(attention)
answer("flash_attention", ["No buffer"], "has room for", room=65536, passes=0)(attention)
answer("flash_attention", ["One pass"], "about 2 times", room=1, passes=2)(attention)


@answer("decode_attention", room=16)
@answer("decode_attention", ["values"], "has shape (128,)", room=128, passes=0)
@answer("decode_attention", ["any length"], "may outgrow", room=4096, passes=0)
def one_token(heads, kv_heads, dim, **options):
    return attention(1, heads, kv_heads, dim, **options)


@answer("decode_attention", ["any length"], "Make that size symbolic")
def the_lengths_of_the_cases(heads, kv_heads, dim):
    func = te.create_prim_func(mk.exercise("decode_attention").solution(heads, kv_heads, dim))
    n = func.params[1].shape[0]
    func = tirx.PrimFunc([*func.params, n], func.body, func.ret_type, func.attrs)
    return func.specialize({n: tirx.const(3001 if heads == 2 else 4 * heads + 1, n.ty.dtype)})


def matvec(n, k, bits, how):
    X = te.placeholder((1, k), "float32", name="X")
    W = te.placeholder((n // 16, k * bits // 8, 16), "int8" if bits == 8 else "uint8", name="W")
    S = te.placeholder((n // 16, k // 32, 16), "float16", name="S")
    j = te.reduce_axis((0, k), name="j")
    narrow = "float16" if "float16" in how else "float32"

    def weight(b, q, c):
        if bits == 8:
            return W[b, q, c].astype(narrow) * S[b, q // 32, c].astype(narrow)
        half = (W[b, q // 2, c].astype("int32") >> (q % 2 * 4)) & 15
        return (half.astype(narrow) - tirx.const(8, narrow)) * S[b, q // 32, c].astype(narrow)

    M = te.compute((n // 16, k, 16), weight, name="M")
    total = "float16" if how == "float16 sums" else "float32"

    def tile(b, c):
        return te.sum(X[0, j].astype(total) * M[b, j, c].astype(total), axis=j)

    tiles = te.compute((n // 16, 16), tile, name="tiles")
    Y = te.compute((1, n), lambda t, i: tiles[i // 16, i % 16].astype("float32"), name="Y")
    sch = mk.schedule([X, W, S, Y])
    b, c, along = sch.get_loops("tiles")
    group, step = sch.split(along, [None, 32])
    sch.reorder(b, group, step, c)
    places = {"a step stored": step, "a group stored": group, "16 rows stored": b}
    if how in places or how == "only the conversion on vectors":
        sch.compute_at("M", places.get(how, step))
        sch.vectorize(sch.get_loops("M")[-1])
    else:
        sch.compute_inline("M")
    sch.parallel(b)
    if how != "only the conversion on vectors":
        sch.vectorize(sch.split(c, [None, 12])[1] if how == "guarded lanes" else c)
    return sch


for bits in (8, 4):
    exercise = f"matvec_int{bits}"
    for how in ("a step stored", "a group stored", "float16 weights"):
        answer(exercise, bits=bits, how=how)(matvec)
    for how, loses, says in [
        ("float16 sums", "float32", "kept in float16"),
        ("16 rows stored", "never stored", "M holds 2,560 values"),
        ("only the conversion on vectors", "vectors", "no vectorized loop"),
        ("guarded lanes", "vectors", "plain loop"),
    ]:
        answer(exercise, [loses], says, bits=bits, how=how)(matvec)


@answer("matvec_int8", part="float32")
@answer("matvec_int8", ["float32"], "kept in float16", part="float16")
def scaled_once_for_each_group(n, k, part):
    @T.prim_func
    def main(
        X: T.Buffer((1, k), "float32"),
        W: T.Buffer((n // 16, k, 16), "int8"),
        S: T.Buffer((n // 16, k // 32, 16), "float16"),
        Y: T.Buffer((1, n), "float32"),
    ):
        for b in T.parallel(n // 16):
            sums = T.alloc_buffer((16,), part)
            for c in range(16):
                Y[0, 16 * b + c] = 0.0
            for g in range(k // 32):
                for c in range(16):
                    sums[c] = T.Cast(part, 0)
                for j in range(32 * g, 32 * g + 32):
                    for c in T.vectorized(16):
                        term = T.meta_var(X[0, j] * T.Cast("float32", W[b, j, c]))
                        sums[c] = T.Cast(part, T.Cast("float32", sums[c]) + term)
                for c in range(16):
                    Y[0, 16 * b + c] += T.Cast("float32", sums[c]) * T.Cast("float32", S[b, g, c])

    return main


@pytest.mark.slow
@pytest.mark.parametrize("entry", answer)
def test_an_answer_loses_only_what_it_misses(entry):
    check_marks(*entry)
