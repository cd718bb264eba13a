"""Tries each capability for real. Each gets its own process, since some faults are crashes."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from mlckit.runtime.cuda.driver import INSTALL

_SECONDS = 180
_REINSTALL = "Reinstall the kit in a fresh virtual environment."

_PROGRAM = """
import numpy as np, tvm
from tvm import te
A = te.placeholder((256,))
program = te.create_prim_func([A, te.compute((256,), lambda i: A[i] * 2, name="B")])
"""
_IMPORT = """
import tvm
from tvm import s_tir
print("version", tvm.__version__)
"""
_ROUND_TRIP = """
import copy, tvm_ffi
module = tvm.IRModule({"main": program})
assert tvm_ffi.structural_equal(tvm.ir.load_json(tvm.ir.save_json(module)), copy.deepcopy(module))
print("version", tvm_ffi.__version__, "saves and copies modules")
"""
_KERNEL = """
import mlckit as mk
sch = mk.schedule(program)
outer, inner = sch.split(sch.get_loops("B")[0], [None, 8])
sch.parallel(outer)
sch.vectorize(inner)
x = np.arange(256, dtype="float32")
assert (mk.build(sch)(x) == 2 * x).all(), "the kernel gave wrong values"
cpu, threads = tvm.target.codegen.llvm_get_system_cpu(), tvm.runtime.num_threads()
print(f"compiled for {cpu}, and ran on {threads} threads")
"""
_WORKER = """
import mlckit as mk
assert (report := mk.check(program, lambda a: 2 * a)), report
assert not mk.check(program, lambda a: 3 * a), "a wrong program passed"
print("passes a right program, and fails a wrong one")
"""
_JUPYTER = """
import ipykernel, ipywidgets, jupyterlab, matplotlib.figure
print("JupyterLab", jupyterlab.__version__)
"""
_COURSE = """
from mlckit.classroom.lab import FIRST_PAGE, course_files
from mlckit.grading.catalogue import in_course_order
assert FIRST_PAGE in course_files(), "the notebooks are missing"
print(len(course_files()), "notebooks,", len(in_course_order()), "exercises")
"""


_BOUND = """
import mlckit as mk
sch = mk.schedule(program)
for loop, axis in zip(sch.split(sch.get_loops("B")[0], [None, 64]), ("blockIdx.x", "threadIdx.x")):
    sch.bind(loop, axis)
"""
_SIMULATOR = """
assert (report := mk.check(sch, lambda a: 2 * a, "sim")), report
print("runs GPU programs with no GPU")
"""
# A capability that is merely absent exits with 3, after printing its cause and the advice.
_OPTIONAL = """
from mlckit.runtime.cuda import driver
try:
    {}
except driver.Unavailable as error:
    print(error.cause, error.advice, sep="\\n")
    raise SystemExit(3)
"""
_NVRTC = 'print("compiles for", mk.build(sch, "sim").resources()[0].arch)'
_CUDA = """report = mk.check(sch, lambda a: 2 * a, "cuda")
    assert report, " ".join(repr(report).split())
    print("ran on {0.name} ({0.arch})".format(driver.find_device()))"""

_EXTRA = """
import sys
try:
    import {0}
except ImportError:
    print("not installed, and lesson {2} needs it")
    print(f'In the folder of the kit: {{sys.executable}} -m pip install ".[{1}]"')
    raise SystemExit(3)
print("{0}", {0}.__version__)
"""
_COMPILER = """
import pathlib
from mlckit.runtime import c
try:
    c.Loaded(c.compile_library("void kernel(void) {}", pathlib.Path.cwd()), []).bind([])()
except (c.NoCompiler, ValueError):
    print("none works, and kernel.with_source needs one", "Install gcc or clang.", sep="\\n")
    raise SystemExit(3)
print("builds edited code")
"""
_SANDBOX = """
from mlckit.classroom.marking.submission import protections
from mlckit.runtime.sandbox.rules import PROTECTIONS
if lacking := [name for name in PROTECTIONS if name not in protections()]:
    print("grading here does not protect:", ", ".join(lacking))
    print("Only instructors need this. It takes Linux 5.13 with Landlock, and libseccomp2.")
    raise SystemExit(3)
print("grading has every protection")
"""


@dataclass(frozen=True)
class Diagnosis:
    name: str
    ok: bool
    detail: str
    mend: str = ""
    optional: bool = False  # the course works without it


def diagnose() -> Iterator[Diagnosis]:
    """Stops at a fault that everything after it would only repeat."""
    pip = f"{sys.executable} -m pip"
    pinned = [need for need in metadata.requires("mlckit") or () if need.startswith("apache-tvm")]
    install = f"Run: {pip} install {' '.join(pinned)}"
    if any(distribution.name == "tvm" for distribution in metadata.distributions()):
        install = f"The package `tvm` is an unrelated one. Run: {pip} uninstall tvm\n{install}"
    yield _probe("Jupyter", _JUPYTER, f"Run: {pip} install jupyterlab ipywidgets matplotlib")
    for name, code, mend in (
        ("TVM", _IMPORT, install),
        ("tvm-ffi", _PROGRAM + _ROUND_TRIP, f"Versions 0.1.15 and 0.1.16 crash TVM. {install}"),
        ("CPU kernel", _PROGRAM + _KERNEL, install),
        ("Checker", _PROGRAM + _WORKER, f"It must be able to start processes. {_REINSTALL}"),
        ("Course", _COURSE, _REINSTALL),
        ("Simulator", _PROGRAM + _BOUND + _SIMULATOR, _REINSTALL),
    ):
        yield (diagnosis := _probe(name, code, mend))
        if not diagnosis.ok:
            return
    yield _probe("Tuning", _EXTRA.format("xgboost", "tune", 4), _REINSTALL)
    yield _probe("PyTorch", _EXTRA.format("torch", "torch", 5), _REINSTALL)
    yield _probe("C compiler", _COMPILER, _REINSTALL)
    yield _probe("Sandbox", _SANDBOX, _REINSTALL)
    yield _probe("NVRTC", _PROGRAM + _BOUND + _OPTIONAL.format(_NVRTC), INSTALL)
    yield diagnose_cuda()


def diagnose_cuda() -> Diagnosis:
    mend = 'See what nvidia-smi says. Until then, use target="sim".'
    return _probe("CUDA", _PROGRAM + _BOUND + _OPTIONAL.format(_CUDA), mend)


def _probe(name: str, code: str, mend: str) -> Diagnosis:
    with tempfile.TemporaryDirectory() as empty:  # so that no file of the student's is imported
        try:
            command = [sys.executable, "-c", code]
            run = subprocess.run(command, cwd=empty, capture_output=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return Diagnosis(name, False, f"no answer in {_SECONDS} s", mend)
    if run.returncode == 3:
        cause, advice = run.stdout.decode(errors="replace").splitlines()[-2:]
        return Diagnosis(name, False, cause, advice, optional=True)
    lines = (run.stderr if run.returncode else run.stdout).decode(errors="replace").splitlines()
    if run.returncode not in (0, 1):
        return Diagnosis(name, False, f"crashed (exit status {run.returncode})", mend)
    return Diagnosis(name, not run.returncode, lines[-1] if lines else "", mend * run.returncode)
