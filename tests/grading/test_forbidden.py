"""What an exercise forbids is refused under any name, by the student's check and by the grader."""

import runpy
import sys

import pytest
from helpers import graded, mlckit

import mlckit as mk

pytestmark = pytest.mark.slow
SPEC = """
import numpy as np
from mlckit.grading import Spec
from mlckit.grading.sketches import Sketch
sketch = Sketch([("add", 0, 1)])
SPEC = Spec(format=1, title="-", statement="-", value_points=2, forbids={forbids!r}, {rest})
"""
LOWER = "kind='module', start=sketch.module, reference=lambda x, y: x + y"
PRODUCT = "kind='numpy', inputs=lambda: [(3, 3), (3, 3)], reference=np.matmul"
PASS = "tvm.relax.transform.LegalizeOps"
IMPORTS = "import numpy as np, tvm, mlckit as mk\nfrom tvm import relax\n"


def scores(folder, forbids, rest, code):
    """The grade from the student's own check, and the one from the grader."""
    exercise = folder / "course/week1/task"
    exercise.mkdir(parents=True)
    (exercise / "exercise.py").write_text(SPEC.format(forbids=forbids, rest=rest))
    (exercise / "starter.py").write_text("def task():\n    ...\n")
    (folder / "a.py").write_text(IMPORTS + code)
    seen = mk.exercise("task", exercise).check(runpy.run_path(folder / "a.py")["task"])
    return seen, graded(folder / "a.py", "--from", exercise)["score"]


@pytest.mark.parametrize(
    ("forbids", "rest", "code"),
    [
        (PASS, LOWER, "from tvm.relax.transform import LegalizeOps as L\ntask = lambda m: L()(m)"),
        (PASS, LOWER, "task = lambda m: relax.get_pipeline('zero')(m)"),
        (
            PASS,
            LOWER,
            "made = tvm.transform.Sequential([relax.transform.LegalizeOps()])\n"
            "task = lambda m: made(m)",
        ),
        ("tvm.topi", LOWER, "task = lambda m: relax.transform.LegalizeOps()(m)"),
        ("tvm.relax.BlockBuilder", LOWER, "task = lambda m: relax.BlockBuilder(m).get()"),
        ("numpy.matmul", PRODUCT, "task = lambda a, b: np.matmul(a, b)"),
        ("numpy.matmul", PRODUCT, "from numpy import matmul as m\ntask = lambda a, b: m(a, b)"),
        ("numpy.einsum", PRODUCT, "task = lambda a, b: np.einsum('ik,kj', a, b)"),
        (
            "numpy.dot",
            PRODUCT,
            "def task(a, b):\n    try:\n        return np.dot(a, b)\n"
            "    except OSError:\n        return np.dot(a, b)",
        ),
    ],
    ids=range(9),
)
def test_a_forbidden_call_earns_nothing(tmp_path, forbids, rest, code):
    tracer = sys.gettrace()
    seen, score = scores(tmp_path, [forbids], rest, code)
    assert (seen.score, score) == (0, 0)
    assert seen.findings[0].cause == f"An answer to this exercise may not use {forbids}."
    assert sys.gettrace() is tracer
    assert type(sys.modules["numpy"].matmul).__name__ == "ufunc"


@pytest.mark.parametrize(
    "code",
    [
        "relax.transform.LegalizeOps()\ntask = lambda m: relax.transform.FoldConstant()(m)",
        "from mlckit.library.ops import matmul\ndef task(m):\n    matmul, mk.recipes\n    return m",
        "def task(m):\n    mk.build(m)\n    return m",
    ],
    ids=["used elsewhere", "only named", "used by the kit"],
)
def test_only_the_answers_own_calls_count(tmp_path, code):
    seen, score = scores(tmp_path, [PASS], LOWER, code)
    assert (seen.score, score) == (2, 2)


@pytest.mark.parametrize(
    "code",
    [
        "from mlckit import ops\ndef bmm_relu_te(*sizes):\n    return ops.bmm_relu(*sizes)",
        "from mlckit.library.ops import bmm_relu as bmm_relu_te",
    ],
)
def test_the_ready_programs_are_forbidden_however_they_are_imported(tmp_path, code):
    (tmp_path / "a.py").write_text(code)
    seen = mk.exercise("bmm_relu_te").check(runpy.run_path(tmp_path / "a.py")["bmm_relu_te"])
    assert "may not use mk.ops" in repr(seen)
    assert seen.score == graded(tmp_path / "a.py", "--exercises", "bmm_relu_te")["score"] == 0


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("numpy.matmull", "cannot be found"),
        ("math", "a compiled module"),
        ("numpy.ndarray.dot", "a compiled method"),
    ],
)
def test_a_name_that_cannot_be_enforced_is_the_authors_error(tmp_path, name, words):
    with pytest.raises(ValueError, match=words):
        scores(tmp_path, [name], PRODUCT, "task = np.matmul")
    assert mlckit("grade", tmp_path / "a.py", "--from", tmp_path / "course").exit_code == 2
