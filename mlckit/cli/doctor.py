"""`mlckit doctor`: tests each capability of the installation.

The probes run in another process, because a broken installation can crash Python.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Annotated

import typer

from mlckit.cli import probes
from mlckit.cli.common import say
from mlckit.files import how_to_install

_GPU_HELP = "Run every GPU solution, and one deliberate bug, on each GPU. Prints a report to send."

_TIMEOUT_SECONDS = 180
_REINSTALL = "Reinstall the kit in a fresh virtual environment."


def doctor(gpu: Annotated[bool, typer.Option("--gpu", help=_GPU_HELP)] = False) -> None:
    """Test each capability, and say how to fix any that fails."""
    if gpu:
        from mlckit.cli.gpu_report import diagnose_gpus  # it loads TVM

    healthy = True
    width = 22 if gpu else 11
    for found in diagnose_gpus() if gpu else diagnose():
        verdict = "ok" if found.ok else "--" if found.optional else "FAIL"
        say(verdict, f"{' ' * (4 - len(verdict))}{found.name:<{width}}", found.detail)
        healthy = healthy and (found.ok or found.optional)
        if found.fix:
            say(found.fix)
    raise typer.Exit(0 if healthy else 1)


@dataclass(frozen=True)
class Diagnosis:
    """One line of the doctor's report. `fix` says what to do if the check failed."""

    name: str
    ok: bool
    detail: str
    fix: str = ""
    optional: bool = False  # the course works without it


def diagnose() -> Iterator[Diagnosis]:
    """Yield each probe's result. Stop if an essential probe fails, since the rest would too."""
    pip = f"{sys.executable} -m pip"
    pinned = [need for need in metadata.requires("mlckit") or () if need.startswith("apache-tvm")]
    install = f"Run: {pip} install {' '.join(pinned)}"
    if any(distribution.name == "tvm" for distribution in metadata.distributions()):
        install = f"The package `tvm` is an unrelated one. Run: {pip} uninstall tvm\n{install}"
    # In an empty folder, no file of the student's is imported.
    with tempfile.TemporaryDirectory() as empty, closing(_ProbeProcess(empty)) as process:
        run = process.run
        yield run("Jupyter", probes.jupyter, f"Run: {pip} install jupyterlab ipywidgets matplotlib")
        for name, probe, fix in (
            ("TVM", probes.import_tvm, install),
            ("tvm-ffi", probes.save_and_copy, f"Versions 0.1.15 and 0.1.16 crash TVM. {install}"),
            ("CPU kernel", probes.cpu_kernel, install),
            ("Checker", probes.checker, f"It must be able to start processes. {_REINSTALL}"),
            ("Course", probes.course, _REINSTALL),
            ("Simulator", probes.simulator, _REINSTALL),
        ):
            diagnosis = run(name, probe, fix)
            yield diagnosis
            if not diagnosis.ok:
                return
        yield run("Tuning", probes.tuning)
        yield run("PyTorch", probes.pytorch)
        yield run("mk.llm", probes.language_model)
        yield run("C compiler", probes.c_compiler)
        yield run("Sandbox", probes.sandbox)
        yield run("NVRTC", probes.nvrtc, how_to_install("cuda"))
        meanwhile = 'Until then, use target="sim".'
        yield run("CUDA", probes.cuda, f"See what nvidia-smi says. {meanwhile}")
        yield run("WebGPU", probes.webgpu, f"Update the graphics driver. {meanwhile}")


class _ProbeProcess:
    """Runs all probes in one process, since TVM loads slowly, and restarts it after a crash."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._process: subprocess.Popen[str] | None = None

    def run(self, name: str, probe: Callable[[], str], fix: str = _REINSTALL) -> Diagnosis:
        """Run one probe. `fix` is the advice to give if it fails and offers none of its own."""
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-m", probes.__name__],
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        assert process.stdin and process.stdout
        deadline = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        deadline.daemon = True
        deadline.start()
        print(probe.__name__, file=process.stdin, flush=True)
        began = time.monotonic()
        answer = process.stdout.readline()
        too_late = time.monotonic() - began > _TIMEOUT_SECONDS - 1
        deadline.cancel()
        if answer:
            found = Diagnosis(name, **json.loads(answer))
            return found if found.ok or found.fix else replace(found, fix=fix)
        self.close()
        crash = f"crashed (exit status {process.returncode})"
        return Diagnosis(
            name, False, f"no answer in {_TIMEOUT_SECONDS} s" if too_late else crash, fix
        )

    def close(self) -> None:
        if self._process:
            self._process.communicate()
        self._process = None
