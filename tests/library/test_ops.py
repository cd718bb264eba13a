"""The ready programs compute what NumPy does, and refuse what they cannot."""

import numpy as np
import pytest
from operators import call, convolve, findings, softmax
from tvm import te

import mlckit as mk

FUSED = {"bias": True, "relu": True}


@pytest.mark.parametrize(
    "case",
    [
        call("matmul", 3, 5, 7),
        call("matmul", 3, 5, 7, **FUSED),
        call("matmul", 2, 1, 3, bias=True, dtype="int32"),
        call("bmm", 1, 3, 5, 2, bias=True),
        call("bmm_relu", 2, 3, 5, 7),
        call("conv2d", 2, 3, 7, 9, 4, 3),
        call("conv2d", 1, 2, 7, 9, 4, 3, stride=(2, 3), padding=(1, 0, 2, 3), **FUSED),
        call("conv2d", 2, 3, 7, 9, 4, 2, stride=2, padding=(1, 2), layout="NHWC", **FUSED),
        call("softmax", 3, 5),
        call("softmax", 3, 5, 2, axis=1, dtype="float64"),
        call("cumsum", 1),
        call("cumsum", 3, 5),
        call("cumsum", 3, 5, 2, axis=-2),
    ],
    ids=str,
)
def test_each_matches_numpy(case):
    assert findings(case.program, case.reference) == []


def test_sizes_come_in_the_order_of_the_exercises():
    def shapes(program):
        return [buffer.shape for buffer in mk.show(program).nests[0].buffers[:3]]

    assert shapes(mk.ops.matmul(2, 3, 4)) == [(2, 4), (4, 3), (2, 3)]
    assert shapes(mk.ops.bmm_relu(5, 2, 3, 4)) == [(5, 2, 4), (5, 4, 3), (5, 2, 3)]
    assert shapes(mk.ops.conv2d(1, 2, 8, 9, 4, 3)) == [(1, 2, 8, 9), (4, 2, 3, 3), (1, 4, 6, 7)]
    assert shapes(mk.ops.cumsum((np.int64(2), 3))) == [(2, 3), (2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [call("conv2d", 1, 2, 4, 4, 2, 3, padding=1), call("cumsum", 3, 4)], ids=str
)
def test_the_views_take_them(case):
    assert len(mk.accesses(case.program).writes("C")) >= 12
    assert mk.threads(case.scheduled("sim")).findings == ()
    assert mk.steps(case.scheduled("cpu"), show="python")._repr_html_()


def test_softmax_survives_large_inputs():
    x = np.array([[1000, 1001, 999]], "float32")
    np.testing.assert_allclose(mk.build(mk.ops.softmax(1, 3))(x), softmax(x), rtol=1e-5)


def test_computes_compose():
    a, w = te.placeholder((1, 2, 5, 6), name="A"), te.placeholder((3, 2, 2, 3), name="W")
    compute = mk.ops.compute
    result = compute.softmax(compute.cumsum(compute.conv2d(a, w), axis=2), axis=1)
    assert findings([a, w, result], lambda a, w: softmax(convolve(a, w).cumsum(2), 1)) == []


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (call("matmul", 4, 0, 4), "n must be a whole number of at least 1, not 0"),
        (call("bmm_relu", 2, 4, 4, 2.5), "k must be .* not 2.5"),
        (call("matmul", True, 4, 4), "m must be"),
        (call("matmul", 4, 4, 4, dtype="text"), "dtype must be"),
        (call("conv2d", 1, 1, 4, 9, 1, 5), "5 × 5 window does not fit .* 4 × 9"),
        (call("conv2d", 1, 1, 4, 4, 1, 3, layout="CHWN"), "layout .* not 'CHWN'"),
        (call("conv2d", 1, 1, 4, 4, 1, 3, stride=0), "stride .* not 0"),
        (call("conv2d", 1, 1, 4, 4, 1, 3, padding=(1, 1, 1)), r"padding .* not \(1, 1, 1\)"),
        (call("softmax", 4, 4, axis=2), r"\(4, 4\), so it has no axis 2"),
        (call("softmax", 4, dtype="int32"), "must hold floats"),
        (call("cumsum", 4, axis=-2), "no axis -2"),
        (call("cumsum"), "at least one axis"),
    ],
    ids=str,
)
def test_a_refusal_names_the_fault(case, words):
    with pytest.raises(ValueError, match=words):
        _ = case.program


@pytest.mark.parametrize(
    ("op", "shapes", "words"),
    [
        ("matmul", [(2, 3), (4, 5)], r"A \(2, 3\) and B \(4, 5\) disagree on k"),
        ("matmul", [(2, 3), (3,)], r"B must be 2-dimensional, \[k, n\]"),
        ("matmul", [(2, 3), (3, 5), (2,)], "output channels: 5 and 2"),
        ("matmul", [(te.var("m"), 3), (3, 5)], "fixed sizes"),
        ("bmm", [(2, 2, 3), (3, 3, 5)], "the batch"),
        ("conv2d", [(1, 8, 8, 3), (4, 3, 3, 3)], r"input channels \(layouts NCHW and OIHW\)"),
    ],
)
def test_tensors_must_agree(op, shapes, words):
    tensors = [te.placeholder(shape, name=name) for name, shape in zip("ABD", shapes, strict=False)]
    with pytest.raises(ValueError, match=words):
        getattr(mk.ops.compute, op)(*tensors)
