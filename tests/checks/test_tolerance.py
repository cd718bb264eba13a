"""The allowance for rounding follows the arithmetic, unless the caller sets it."""

import numpy as np
import programs
import pytest
from helpers import kinds
from programs import elementwise
from tvm import te

import mlckit as mk


def rms_norm(dtype, divisor, width=2048):
    X, k = te.placeholder((4, width), dtype, "X"), te.reduce_axis((0, width), "k")

    def wide(i, j):
        return X[i, j].astype("float32")

    S = te.compute((4,), lambda i: te.sum(wide(i, k) * wide(i, k), k), "S")

    def scaled(i, j):
        return (wide(i, j) / te.sqrt(S[i] / divisor)).astype(dtype)

    return [X, te.compute(X.shape, scaled, "O")]


def np_rms_norm(x):
    wide = x.astype("float32")
    return (wide / np.sqrt((wide * wide).mean(1, keepdims=True))).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_output_is_not_charged_for_a_sum_in_float32(dtype):
    assert kinds(mk.check(rms_norm(dtype, 2048), np_rms_norm)) == []
    assert kinds(mk.check(rms_norm(dtype, 2048 * 1.1), np_rms_norm)) == ["wrong-result"]


@pytest.mark.parametrize(("base", "found"), [(10000.0, []), (10010.0, ["wrong-result"])])
def test_the_rounding_of_a_large_angle_is_allowed_for(base, found):
    def angle(p, d):
        return p.astype("float32") / te.power(base, d.astype("float32") / 16)

    program = elementwise(lambda A, p, d: A[p, d] * te.cos(angle(p, d)), (2048, 16))
    angles = np.arange(2048)[:, None] / 10000.0 ** (np.arange(16) / 16)
    assert kinds(mk.check(program, lambda a: a * np.cos(angles))) == found


def test_a_program_cannot_buy_slack_by_rounding_on_purpose():
    program = elementwise(lambda A, i, j: A[i, j].astype("float16").astype("float32"))
    assert kinds(mk.check(program, lambda a: a)) == ["wrong-result"]


def test_a_sum_that_loses_its_terms_is_wrong_and_rounding_is_named():
    X, k = te.placeholder((8192,), "float16", "X"), te.reduce_axis((0, 8192), "k")
    program = [X, te.compute((1,), lambda i: te.sum(te.abs(X[k]), k), "S")]
    report = mk.check(program, lambda x: abs(x).sum(dtype="float32", keepdims=True))
    assert kinds(report) == ["wrong-result"]
    assert "float64" in report.findings[0].message


@pytest.mark.parametrize(
    ("options", "ok"),
    [({}, False), ({"rtol": 0.02}, True), ({"rtol": 0.005}, False), ({"atol": 0.1}, True)],
)
def test_the_caller_can_set_the_tolerance(options, ok):
    program = elementwise(lambda A, i, j: A[i, j] * 1.01)
    assert mk.check(program, lambda a: a, **options).ok == ok


def test_a_tolerance_of_zero_asks_for_the_same_bits():
    assert not mk.check(programs.matmul(k=200), lambda a, b: a.astype(float) @ b, rtol=0).ok


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "0.1"])
def test_a_tolerance_must_be_a_number(value):
    with pytest.raises(ValueError, match="atol must be a number of 0 or more"):
        mk.check(programs.matmul(), np.matmul, atol=value)


def test_a_float16_result_may_be_one_step_off_among_the_subnormals():
    program = programs.elementwise(lambda A, i: A[i], (3,), "float16")
    tiny, step = np.float16([2e-7, 3e-7, 5e-7]), np.finfo("float16").smallest_subnormal
    assert mk.check(program, lambda a: a + step, inputs=[tiny]).ok
    assert not mk.check(program, lambda a: a + 8 * step, inputs=[tiny]).ok
