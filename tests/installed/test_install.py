"""The kit, installed away from the checkout: from a wheel, a path and a git URL."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TRUST
from installed.environments import PYTHONS, ROOT, run
from packaging.specifiers import SpecifierSet

from mlckit.grading.catalogue import find

pytestmark = pytest.mark.slow
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
each_environment = pytest.mark.parametrize("name", PYTHONS)


def test_the_pythons_that_are_claimed_are_the_ones_that_are_tried(python_of):
    ask = "from importlib.metadata import metadata; print(metadata('mlckit')['Requires-Python'])"
    claim = SpecifierSet(run(python_of("newest"), "-c", ask).strip())
    oldest, *_, newest = claim.filter(f"3.{minor}" for minor in range(50))
    assert (oldest, newest) == (PYTHONS["oldest"], PYTHONS["newest"])
    assert f"Python {oldest} to {newest}" in (ROOT / "README.md").read_text("utf-8")


@each_environment
def test_an_installed_kit_lays_out_the_course_and_grades(name, python_of):
    command = python_of(name).with_name("mlckit")
    run(command, "lab", "course", "--no-launch")
    path = Path("course/exercises/02_tensorir.ipynb")
    notebook = json.loads(path.read_text("utf-8"))
    notebook["cells"].append({"cell_type": "code", "source": find("conv2d").text("solution.py")})
    path.write_text(json.dumps(notebook))
    (submission,) = json.loads(run(command, "grade", path, "--json", *TRUST))["submissions"]
    assert submission["score"] == 10
    draw = "import mlckit as mk; print(mk.__file__, mk.exercise('conv2d')._repr_html_())"
    assert run(python_of(name), "-c", draw).startswith(str(command.parents[1]))


@pytest.mark.parametrize("name", ["colab", "newest"])
def test_the_doctor_finds_no_fault(name, python_of):
    report = run(python_of(name).with_name("mlckit"), "doctor")
    assert "FAIL" not in report
    assert "For mlckit[llm], run this" in report  # neither has that extra


@each_environment
def test_the_live_controls_and_the_explanations(name, python_of):
    files = (ROOT / "tests" / file for file in ("notebook/test_live.py", "errors/test_errors.py"))
    run(python_of(name), *PYTEST, *files, "-k", "test_live.py or notebook")


def test_a_beginner_is_told_the_same_on_the_oldest_python(python_of):
    """Its tracebacks have no columns, and its errors have other words."""
    run(python_of("oldest"), *PYTEST, ROOT / "tests/beginner", "-k", "test_it_is_told_its_cause")


def test_doctor_survives_and_names_a_crashing_ffi(tmp_path):
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        tmp_path,
        "apache-tvm-ffi==0.1.16",
    )
    command = [sys.executable, "-m", "mlckit", "doctor"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 1
    assert "tvm-ffi     crashed" in result.stdout
    assert "apache-tvm-ffi==0.1.14.post1" in result.stdout
