"""Compiles C with the system's compiler, and calls it on NumPy arrays. Nothing here guards."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mlckit.ir.lowering import C_FUNCTION
from mlckit.ir.program import Array
from mlckit.runtime.timing import Timer, python_timer

COMPILE_SECONDS = 60
_DIAGNOSTIC = re.compile(
    r"kernel\.cu?(?::(\d+):\d+|\((\d+)\)): (?:fatal |catastrophic )?error:? (.*)"
)


class NoCompiler(RuntimeError):
    pass


def with_the_lines(log: str, source: str) -> str:
    """A compiler's first errors, each with the line that it is about. C and CUDA alike."""
    lines, told = source.split("\n"), []
    for c_line, cuda_line, message in _DIAGNOSTIC.findall(log)[:3]:
        number = int(c_line or cuda_line)
        told += [
            f"Line {number}: {message}",
            *(f"In:  {t.strip()}" for t in lines[number - 1 : number]),
        ]
    return "\n".join(told) or log.strip()[-1000:]


def compile_library(source: str, folder: Path) -> Path:
    """Raises NoCompiler, or ValueError with the compiler's complaint."""
    command = (
        shlex.split(os.environ.get("CC", "")) or [*filter(shutil.which, ("cc", "gcc", "clang"))][:1]
    )
    if not command or not shutil.which(command[0]):
        raise NoCompiler("Running edited C needs a compiler. Install gcc or clang, or set CC.")
    (folder / "kernel.c").write_text(source, "utf-8")
    command += ["-O3", "-march=native", "-shared", "-fPIC", "-Werror=implicit-function-declaration"]
    try:
        run = subprocess.run(
            [*command, "kernel.c", "-o", "kernel.so", "-lm"],
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
            timeout=COMPILE_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise ValueError(f"The compiler was stopped after {COMPILE_SECONDS} s.") from error
    if run.returncode:
        raise ValueError(with_the_lines(run.stderr.decode(errors="replace"), source))
    return folder / "kernel.so"


class Loaded:
    def __init__(self, library: str | Path, scalars: Sequence[bool]) -> None:
        try:
            self._function = getattr(ctypes.CDLL(str(library)), C_FUNCTION)
        except (AttributeError, OSError) as error:
            why = str(error).rpartition(".so: ")[2]
            raise ValueError(
                f"It must define {C_FUNCTION}, and all that it calls ({why})."
            ) from None
        self._function.restype, self._scalars = None, scalars

    def bind(self, arrays: Sequence[Array]) -> Callable[[], object]:
        arguments = [
            np.ctypeslib.as_ctypes_type(a.dtype)(a.item())
            if scalar
            else a.ctypes.data_as(ctypes.c_void_p)
            for a, scalar in zip(arrays, self._scalars, strict=True)
        ]
        return lambda: self._function(*arguments)

    def timer(self, arrays: Sequence[Array]) -> Timer:
        return python_timer(self.bind(arrays))
