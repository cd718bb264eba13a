"""The kit, installed away from the checkout in the ways that the README gives."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlckit.grading.catalogue import find

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("mlckit", "notebooks", "exercises"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_kit_lays_out_the_course_and_grades(route, repository, venv, tmp_path):
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, repository)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{repository.as_uri()}"
    run(venv / "pip", "uninstall", "--yes", "mlckit")
    run(venv / "pip", "install", "--no-compile", package)

    run(venv / "mlckit", "lab", "course", "--no-launch", cwd=tmp_path)
    path = tmp_path / "course/exercises/02_tensorir.ipynb"
    notebook = json.loads(path.read_text("utf-8"))
    notebook["cells"].append({"cell_type": "code", "source": find("conv2d").text("solution.py")})
    path.write_text(json.dumps(notebook))
    (submission,) = json.loads(run(venv / "mlckit", "grade", path, "--json", cwd=tmp_path))[
        "submissions"
    ]
    assert submission["score"] == 10
    assert "FAIL" not in run(venv / "mlckit", "doctor", cwd=tmp_path)
    draw = "import mlckit as mk; print(mk.__file__, mk.exercise('conv2d')._repr_html_())"
    assert run(venv / "python", "-c", draw, cwd=tmp_path).startswith(str(venv.parent))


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
