"""A kernel whose generated code was edited by hand. The sanitizer cannot see inside it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from mlckit.checks import job, limits
from mlckit.checks.kernel import Kernel
from mlckit.ir import lowering
from mlckit.ir import program as programs
from mlckit.ir.program import Array, Module
from mlckit.report import Finding, KernelError
from mlckit.runtime import c, worker
from mlckit.runtime.cuda import nvrtc
from mlckit.runtime.cuda.driver import find_device
from mlckit.runtime.targets import Target
from mlckit.runtime.timing import Timer

NEEDS_A_DEVICE = Finding(
    "unsupported",
    "The edited CUDA compiles, but only a real GPU can run it.\n"
    "The simulator runs TVM's own program, and cannot read CUDA.",
)
_MAX_CHARACTERS = 10**6


class EditedKernel(Kernel):
    """Its first call is tried in the worker, so that a crash costs nothing."""

    def __init__(self, original: Kernel, text: str) -> None:
        if not isinstance(text, str) or len(text) > _MAX_CHARACTERS:
            raise TypeError(f"with_source takes a string of up to {_MAX_CHARACTERS:,} characters.")
        note = "Its code was edited, so memory accesses and races are not checked."
        target = Target(original.ran_on, original.target.config, note)
        super().__init__(original.module, original.name, target, original.sanitize)
        self._text, self._folder = text, tempfile.TemporaryDirectory(prefix="mlckit-")
        try:
            self.edit = self._compile()  # what the worker needs: a library's path, or CUDA
            self._compiled = (
                None if self.ran_on == "sim" else job.load_edit(self.module, self.edit, target)
            )
        except (ValueError, nvrtc.CompileError) as error:
            why = c.with_the_lines(str(error), text) if self.ran_on != "cpu" else error
            raise KernelError(
                [Finding("error", f"The edited code does not compile.\n{why}")]
            ) from None

    def _compile(self) -> str:
        if self.ran_on == "cpu":
            lowering.c_source(self.module)  # which says so if the program has no C form
            if "target datalayout" in self._text or ".cfi_startproc" in self._text:
                raise ValueError('This is not C. Edit the text of kernel.source("c").')
            return str(c.compile_library(self._text, Path(self._folder.name)))
        arch = find_device().arch if self.ran_on == "cuda" else lowering.OLDEST_ARCH
        defined = {kernel.kernel for kernel in nvrtc.compile_cubin(self._text, arch).resources}
        launched = set(programs.function_names(lowering.lower(self.module))) - {"main"}
        if lacking := sorted(launched - defined):
            raise ValueError(f"It must still define the kernel {', '.join(lacking)}.")
        return self._text

    def source(self, language: str | None = None) -> str:
        if language not in (None, "c" if self.ran_on == "cpu" else "cuda"):
            raise ValueError("An edited kernel has only the text that it was given.")
        return self._text

    def inspect(self, module: Module, given: Sequence[Array]) -> Sequence[Finding]:
        arguments = {"saved": programs.save(self.module), "given": list(given), "edit": self.edit}
        try:
            if self._compiled:
                list(
                    worker.stream(job.try_edit, limits.TIMEOUT_SECONDS, on=self.ran_on, **arguments)
                )
        except (worker.Crashed, worker.JobFailed) as death:
            how = str(death).strip().rpartition("\n")[2]
            return [
                Finding(
                    "crash", f"The edited code crashed in a trial run ({how}).\nCheck its indices."
                )
            ]
        except worker.TimedOut:
            return [Finding("timeout", f"A trial run took over {limits.TIMEOUT_SECONDS:g} s.")]
        return []

    def execute(self, arrays: list[Array], given: int) -> None:
        if not self._compiled:
            raise KernelError([NEEDS_A_DEVICE])
        self._compiled.bind(arrays)()
        self.require_margins(arrays)

    def timer(self, arrays: list[Array]) -> Timer:
        if not self._compiled:
            raise KernelError([NEEDS_A_DEVICE])
        return self._compiled.timer(arrays)

    def with_source(self, text: str) -> Kernel:
        return EditedKernel(self, text)
