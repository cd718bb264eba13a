import numpy as np
import programs
import pytest
import tvm
from helpers import kinds
from tvm import te, topi
from tvm.script import tirx as T

import mlckit as mk

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((4, 8), "float32"), RNG.standard_normal((8, 6), "float32")


@pytest.fixture(scope="module")
def matmul():
    return mk.build(programs.matmul(4, 6, 8))


@T.prim_func(s_tir=True)
def shift(a: T.handle, scale: T.float32, b: T.handle):
    n = T.int32()
    X, Y = T.match_buffer(a, (n,)), T.match_buffer(b, (n + 1,))
    Y[0] = 0
    for i in range(n):
        Y[i + 1] = X[i] * scale


def test_numpy_in_and_out(matmul):
    np.testing.assert_allclose(matmul(A, B), A @ B, atol=1e-5)
    np.testing.assert_allclose(matmul(np.asfortranarray(A), B.tolist()), A @ B, atol=1e-5)
    assert matmul.ran_on == "cpu"
    assert matmul(A, B) is not matmul(A, B)


def test_filling_an_output_of_ones_own(matmul):
    out = np.zeros((6, 4), "float32").T
    assert matmul(A, B, out) is out
    np.testing.assert_allclose(out, A @ B, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((A, B.T), ValueError, r"B should be float32\[8, 6\], but is float32\[6, 8\]"),
        ((A.astype(float), B), TypeError, r"A should be float32\[4, 8\], but is float64\[4, 8\]"),
        ((A,), TypeError, "takes 2 inputs .* but got 1"),
        ((A, "B"), TypeError, "B is a str"),
        ((A, B, [[0] * 6] * 4), TypeError, "writes C"),
    ],
)
def test_a_wrong_argument_is_named(matmul, arguments, error, message):
    with pytest.raises(error, match=message):
        matmul(*arguments)


def test_it_compiles_for_this_processor(matmul):
    assert f'"target-cpu"="{tvm.target.codegen.llvm_get_system_cpu()}"' in matmul.source("llvm")
    assert ".text" in matmul.source("asm")


def test_a_tvm_target_is_accepted_and_a_typo_is_not():
    kernel = mk.build(programs.matmul(4, 6, 8), tvm.target.Target("llvm"))
    np.testing.assert_allclose(kernel(A, B), A @ B, atol=1e-5)
    with pytest.raises(ValueError, match="Unknown target 'cpuu'"):
        mk.build(programs.matmul(), "cpuu")


def test_symbolic_sizes_and_scalars():
    kernel = mk.build(shift)
    for n in (3, 5):
        assert kernel(np.ones(n, "float32"), 2).tolist() == [0] + [2] * n
    with pytest.raises(ValueError, match=r"should be float32\[4\], but is float32\[3\]"):
        kernel(np.ones(3, "float32"), 2, np.ones(3, "float32"))
    assert mk.check(shift, lambda x, scale: np.append(np.float32(0), x * scale)).ok


def test_a_stray_write_raises_at_every_call():
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((4,), "float32"), O: T.Buffer((4,), "float32")):
        for i in range(1_000_000):
            O[i] = X[i % 4]

    kernel = mk.build(main)
    for _ in range(2):
        with pytest.raises(mk.KernelError, match=r"writes O\[4\]") as caught:
            kernel(np.ones(4, "float32"))
        assert kinds(caught.value) == ["out-of-bounds"]


@T.prim_func(s_tir=True)
def accumulate(X: T.Buffer((4,), "float32"), O: T.Buffer((4,), "float32")):
    for i in range(4):
        O[i] += X[i]


def test_opting_out():
    ones = np.ones(4, "float32")
    with pytest.raises(mk.KernelError, match="uninitialized-read"):
        mk.build(accumulate)(ones)
    assert mk.build(accumulate)(ones, ones.copy()).tolist() == [2] * 4
    assert np.isnan(mk.build(accumulate, sanitize=False)(ones)).all()


def test_bench_times_programs_kernels_and_functions(matmul):
    seen = []

    def function(a, b):
        seen.append((a.shape, b.shape))

    timings = mk.bench(
        {"fn": function, "program": programs.matmul(4, 6, 8), "kernel": matmul}, repeats=4
    )
    assert [timing.label for timing in timings] == ["fn", "program", "kernel"]
    assert set(seen) == {((4, 8), (8, 6))}
    for timing in timings:
        assert len(timing.samples) == 4
        assert min(timing.samples) <= timing.median <= max(timing.samples)
        assert timing.gflops == pytest.approx(2 * 4 * 6 * 8 / timing.median / 1e9)
    assert len(timings.chart().axes[0].patches) == 3
    assert repr(timings).split()[4:9] == ["on", "cpu", "median", "spread", "GFLOP/s"]


def test_bench_takes_a_size_that_is_a_sum():
    p, n = te.var("p"), te.var("n")
    both = te.placeholder((p + n,), name="both")
    past, new = te.placeholder((p,), name="past"), te.placeholder((n,), name="new")
    joined = topi.concatenate([past, new])
    program = [both, past, new, te.compute((p + n,), lambda i: both[i] + joined[i], "O")]
    assert mk.bench({"sum": program}, repeats=1)["sum"].flops == 13 + 19
    assert mk.check(program, lambda both, past, new: both + np.concatenate([past, new])).ok


def test_bench_counts_only_the_turns_that_run():
    @T.prim_func(s_tir=True)
    def triangle(A: T.Buffer((10, 10), "float32"), O: T.Buffer((10,), "float32")):
        for i in range(10):
            O[i] = 0
            for j in range(i + 1):
                O[i] = O[i] + A[i, j]

    @T.prim_func(s_tir=True)
    def guarded(A: T.Buffer((10, 10), "float32"), O: T.Buffer((10,), "float32")):
        for i in range(10):
            O[i] = 0
            for j in range(10):
                if j <= i:
                    O[i] = O[i] + A[i, j]

    for program in (triangle, guarded):
        assert mk.bench({"it": program}, repeats=1)["it"].flops == 55


def test_bench_refuses_what_it_cannot_time():
    with pytest.raises(TypeError, match="dict"):
        mk.bench(programs.matmul())
    with pytest.raises(ValueError, match="inputs="):
        mk.bench({"NumPy": np.matmul})
    with pytest.raises(mk.KernelError, match="out-of-bounds"):
        mk.bench({"stray": programs.elementwise(lambda A, i, j: A[i + 1, j])})
