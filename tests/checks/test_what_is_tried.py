"""A check's verdict rests on neither one size nor a lucky draw, and its causes are true."""

import numpy as np
import programs
import pytest
from helpers import kinds
from programs import elementwise
from tvm import te, topi
from tvm.script import tirx as T

import mlckit as mk


def doubling(index, blocks=lambda n: (n + 31) // 32):
    @T.prim_func
    def main(a: T.handle, b: T.handle):
        n = T.int32()
        A, B = T.match_buffer(a, (n,)), T.match_buffer(b, (n,))
        T.device_entry()
        block = T.cta_id([blocks(n)])
        t = T.thread_id([32])
        if index(block, t) < n:
            B[index(block, t)] = A[index(block, t)] * 2.0

    return main


@pytest.mark.parametrize(
    ("program", "size"),
    [
        (doubling(lambda block, t: t), "n=33"),
        (doubling(lambda block, t: block * 32 + t, lambda n: 4), "n=129"),
        (doubling(lambda block, t: block * 32 + t), None),
    ],
    ids=["no block index", "a fixed grid", "right"],
)
def test_sizes_past_each_block_are_tried(program, size):
    report = mk.check(program, lambda a: a * 2, "sim")
    assert [finding.case for finding in report.findings[:1]] == ([size] if size else [])


def test_a_size_past_a_scratch_buffer_is_tried():
    @T.prim_func(s_tir=True)
    def main(a: T.handle, b: T.handle):
        m, n = T.int32(), T.int32()
        A, B = T.match_buffer(a, (m, n)), T.match_buffer(b, (m, n))
        for i in range(m):
            row = T.alloc_buffer((500,))
            for j in range(n):
                row[j] = A[i, j]
            for j in range(n):
                B[i, j] = row[n - 1 - j]

    (finding,) = mk.check(main, lambda a: a[:, ::-1]).findings
    assert (finding.kind, finding.case) == ("out-of-bounds", "m=13, n=501")


def test_sizes_that_the_program_or_the_reference_rules_out_are_not_tried():
    @T.prim_func(s_tir=True)
    def main(a: T.handle, b: T.handle):
        n = T.int32()
        A, B = T.match_buffer(a, (n,)), T.match_buffer(b, (n,))
        assert n <= 16, "too long"
        S = T.alloc_buffer((16,))
        for i in range(n):
            S[i] = A[i] - A[1]
        for i in range(n):
            B[i] = S[i]

    assert kinds(mk.check(main, lambda a: a - a[1])) == []


def maximum(shape, keep=lambda k: k >= 0, start=None):
    X, k = te.placeholder(shape, name="X"), te.reduce_axis((0, shape[-1]), "k")
    M = te.compute(
        shape[:-1], lambda *i: te.max(te.if_then_else(keep(k.var), X[(*i, k)], -1e30), k), "M"
    )
    return [X, M if start is None else topi.maximum(M, start)]


def drops_a_lane():
    """It reads every element, but one of its partial maxima never reaches the result."""
    X = te.placeholder((64,), name="X")
    k, r = te.reduce_axis((0, 2), "k"), te.reduce_axis((0, 31), "r")
    part = te.compute((32,), lambda lane: te.max(X[k * 32 + lane], k), "part")
    return [X, te.compute((), lambda: te.max(part[r], r), "M")]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize(
    ("program", "words"),
    [
        (maximum((2, 40), lambda k: k < 32), ", 32:40]."),
        (maximum((20_000,), lambda k: k != 12_345), "X[12345], which it never reads"),
        (maximum((50,), start=0.0), "starts at 0"),
        (maximum((50,), start=-1.0), "every input is negative"),
        (maximum((50,), start=-1e4), "below -1,000,000"),
        (drops_a_lane(), "leaves out X[31:64:32]"),
    ],
    ids=["columns", "one of many", "starts at 0", "starts at -1", "starts at -10,000", "a lane"],
)
def test_a_wrong_maximum_fails_at_every_seed(program, words, seed):
    (finding,) = mk.check(program, lambda x: x.max(-1), seed=seed).findings
    assert words in finding.message


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8"])
def test_a_right_maximum_and_minimum_pass(dtype):
    X = te.placeholder((3, 40), dtype, "X")
    program = [X, topi.max(X, 1), topi.min(X, 1)]
    assert kinds(mk.check(program, lambda x: (x.max(1), x.min(1)))) == []


def test_an_argmax_that_starts_at_zero_fails_with_no_false_cause():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((20,)), O: T.Buffer((1,), "int64")):
        best = T.float32(0)
        O[0] = 0
        for i in range(20):
            if A[i] > best:
                best = A[i]
                O[0] = i

    (finding,) = mk.check(main, lambda a: a.argmax()).findings
    assert "every input is negative" in finding.evidence
    assert "by hand" in finding.advice


@pytest.mark.parametrize("side", [8, 1024])
def test_a_threshold_that_random_values_never_reach(side):
    relu = elementwise(lambda A, i, j: te.max(A[i, j], 0), (side, side))
    assert "8 times as large" in repr(mk.check(relu, lambda a: a.clip(0, 6)))


def test_a_comparison_that_is_wrong_only_at_zero():
    program = elementwise(lambda A, i, j: A[i, j] >= 0, dtype="int32")
    assert "some inputs are 0" in repr(mk.check(program, lambda a: a > 0))


def test_either_size_is_tried_as_the_larger():
    m, n = te.var("m"), te.var("n")
    A = te.placeholder((m, n), name="A")
    B = te.compute((m, n), lambda i, j: te.if_then_else(i < n, A[i, j], 0))
    assert mk.check([A, B], np.copy).findings[0].case == "m=19, n=13"


def test_a_program_may_need_a_few_elements():
    A = te.placeholder((te.var("n"),), name="A")
    assert kinds(mk.check([A, te.compute((3,), lambda i: A[i])], lambda a: a[:3])) == []


def test_no_maximum_is_blamed_in_a_program_that_has_none():
    leaky = elementwise(lambda A, i, j: te.if_then_else(A[i, j] > 0, A[i, j], A[i, j] * (1 // 10)))
    assert "T.max" not in repr(mk.check(leaky, lambda a: np.where(a > 0, a, a / 10)))


def test_a_bound_kernel_gets_the_same_inputs_for_what_it_still_takes():
    X, W = te.placeholder((40,), name="X"), te.placeholder((40,), name="W")
    kernel = mk.build([X, W, topi.maximum(topi.max(X * W), 0.0)]).bind(W=np.ones(40, "float32"))
    assert "starts at 0" in repr(mk.check(kernel, np.max))


def product(term, depth=8):
    A, B = te.placeholder((8, 8), name="A"), te.placeholder((8, 8), name="B")
    k = te.reduce_axis((0, depth), "k")
    return [A, B, te.compute((8, 8), lambda i, j: te.sum(term(A, B, i, j, k), k), "C")]


def windows(term):
    X, k = te.placeholder((12,), name="X"), te.reduce_axis((0, 3), "k")
    return [X, te.compute((4,), lambda i: te.sum(X[term(i, k)], k), "Y")]


def stencil(offsets):
    X = te.placeholder((8, 8), name="X")
    return [X, te.compute((6, 6), lambda i, j: sum(X[i + a, j + b] for a, b in offsets), "Y")]


def box_sum(x):
    return np.lib.stride_tricks.sliding_window_view(x, (3, 3)).sum((2, 3))


@pytest.mark.parametrize("target", ["cpu", "sim"])
@pytest.mark.parametrize(
    ("program", "reference", "words"),
    [
        (product(lambda A, B, i, j, k: A[i, k] * B[k, j], 7), np.matmul, "leaves out A[0, 7]"),
        (product(lambda A, B, i, j, k: A[i, k] * B[j, k]), np.matmul, "That is B transposed"),
        (
            windows(lambda i, k: i + k),
            lambda x: x[0:4] + x[2:6] + x[4:8],
            "steps of 1, and should move in steps of 2",
        ),
        (stencil(list(np.ndindex(3, 3))[:-1]), box_sum, "leaves out X[2, 2]"),
        (product(lambda A, B, i, j, k: A[i, k] + B[k, j]), np.matmul, "check the arithmetic"),
    ],
    ids=["dropped term", "transposed", "stride", "neighbour", "operator"],
)
def test_the_elements_that_a_wrong_value_depends_on_name_its_cause(
    program, reference, words, target
):
    sch = mk.schedule(program)
    if target == "sim":
        sch.bind(sch.get_loops(program[-1].op.name)[0], "threadIdx.x")
    (finding,) = mk.check(sch, reference, target).findings
    assert words in finding.message


def test_a_relu_hides_no_dependence():
    def reference(a, b):
        return np.maximum(a @ b, 0) ** 2

    for seed in range(3):
        assert "right input elements" in repr(mk.check(programs.mm_relu(), reference, seed=seed))


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (lambda A, i, j: A[i, j] * A[i, j] * 1e-8, np.exp),
        (lambda A, i, j: te.if_then_else(j < 8, A[i, j], A[i, j] + 1), np.copy),
    ],
)
def test_no_pattern_is_claimed_that_does_not_hold_everywhere(rule, reference):
    (finding,) = mk.check(elementwise(rule, (4, 12)), reference).findings
    assert "by hand" in finding.advice
