"""`mk.build`, and the kernels that it makes for each target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlckit.checks import limits
from mlckit.checks.edited import EditedKernel
from mlckit.checks.kernel import Kernel
from mlckit.checks.lint import bound_to_gpu
from mlckit.checks.model_kernel import ModelKernel
from mlckit.checks.sanitizer import sanitize as run_sanitizer
from mlckit.checks.simulation import GpuProgram, Simulation, unsupported
from mlckit.display import Displayed
from mlckit.ir import lowering, models
from mlckit.ir import program as programs
from mlckit.ir.cost import read_cost
from mlckit.ir.plain import Unsupported
from mlckit.ir.program import Array, Module, Program
from mlckit.report import Finding, KernelError
from mlckit.runtime import native
from mlckit.runtime.cuda import device, nvrtc
from mlckit.runtime.cuda.driver import find_device
from mlckit.runtime.targets import Target, resolve
from mlckit.runtime.timing import Timer


def build(
    program: Program, target: Any = "cpu", *, func: str | None = None, sanitize: bool = True
) -> Kernel:
    """Compile a program. The kernel's first call is sanitized, unless `sanitize` is false."""
    if (model := models.pick_model(program, func)) is not None:
        return ModelKernel(model, func or "main", resolve(target), sanitize, _kernel)
    module, name = programs.pick_function(program, func)
    return _kernel(programs.isolate(module, name), name, resolve(target), sanitize)


def _kernel(module: Module, name: str, target: Target, sanitize: bool) -> Kernel:
    on_gpu = CudaKernel if target.ran_on == "cuda" else SimulatedKernel
    return (CpuKernel if target.ran_on == "cpu" else on_gpu)(module, name, target, sanitize)


class CpuKernel(Kernel):
    def __init__(self, module: Module, name: str, target: Target, sanitize: bool) -> None:
        super().__init__(module, name, target, sanitize)
        cost = read_cost(module)
        if refusal := bound_to_gpu(cost) or limits.too_large_to_compile(cost):
            raise KernelError([refusal])
        self._compiled = native.Compiled(module, target)

    def source(self, language: str | None = None) -> str:
        """The code: "c" to read and edit; or what really runs, "llvm" for LLVM IR and "asm".

        The default is C, or LLVM IR for a program that has no C form.
        """
        if language is None:
            try:
                return self.source("c")
            except (ValueError, RuntimeError):
                language = "llvm"
        _require_language(language, ("c", "llvm", "asm"))
        if language == "c":
            return lowering.c_source(self.module)
        return str(self._compiled.library.inspect_source(language.replace("llvm", "ll")))

    def with_source(self, text: str) -> Kernel:
        return EditedKernel(self, text)

    def inspect(self, module: Module, given: Sequence[Array]) -> Sequence[Finding]:
        return run_sanitizer(module, given, inputs=0).findings

    def execute(self, arrays: list[Array], given: int) -> None:
        self._compiled.bind(arrays)()
        self.require_margins(arrays)

    def timer(self, arrays: list[Array]) -> Timer:
        return self._compiled.timer(arrays)


@dataclass(frozen=True, repr=False)
class ResourceTable(Displayed):
    kernels: tuple[nvrtc.Resources, ...]

    def __getitem__(self, index: int) -> nvrtc.Resources:
        return self.kernels[index]


class GpuKernel(Kernel):
    def __init__(self, module: Module, name: str, target: Target, sanitize: bool) -> None:
        super().__init__(module, name, target, sanitize)
        self._program = GpuProgram(module)

    def source(self, language: str = "cuda") -> str:
        """The generated code: "cuda", "metal", "webgpu" or "opencl". No GPU is needed."""
        _require_language(language, lowering.LANGUAGES)
        return lowering.device_source(lowering.lower(self.module, language), language)

    def with_source(self, text: str) -> Kernel:
        return EditedKernel(self, text)

    def resources(self, arch: str | None = None) -> ResourceTable:
        """Registers, shared bytes and spills, from NVRTC. It needs the `cuda` extra, not a GPU."""
        arch = arch or (find_device().arch if self.ran_on == "cuda" else lowering.OLDEST_ARCH)
        return ResourceTable(nvrtc.compile_cubin(self.source(), arch).resources)

    def sized(self, module: Module) -> GpuProgram:
        return self._program if module.same_as(self.module) else GpuProgram(module)


class SimulatedKernel(GpuKernel):
    """Every call is simulated, and so every call is tested."""

    def inspect(self, module: Module, given: Sequence[Array]) -> Sequence[Finding]:
        return self.sized(module).index_faults(given)

    def simulate(self, given: Sequence[Array]) -> Simulation:
        try:
            result = self.sized(programs.specialize(self.module, given)).simulate(given, inputs=0)
        except Unsupported as construct:
            raise KernelError([unsupported(construct)]) from None
        # Some faults end the run, and then there is no result to give back.
        fatal = [f for f in result.findings if f.kind in limits.ENDS_A_RUN]
        self.enforce(result.findings if self.sanitize else fatal)
        self.launches = result.launches
        return result

    def execute(self, arrays: list[Array], given: int) -> None:
        arrays[:] = self.simulate(arrays[:given]).arrays


class CudaKernel(GpuKernel):
    def __init__(self, module: Module, name: str, target: Target, sanitize: bool) -> None:
        super().__init__(module, name, target, sanitize)
        self._compiled = device.Compiled(module)

    def inspect(self, module: Module, given: Sequence[Array]) -> Sequence[Finding]:
        program = self.sized(module)
        if limits.too_large_to_simulate(program.cost):
            return program.index_faults(given)
        return program.index_faults(given) or program.simulate(given, inputs=0).findings

    def execute(self, arrays: list[Array], given: int) -> None:
        self._compiled.run(arrays)

    def timer(self, arrays: list[Array]) -> Timer:
        return self._compiled.timer(arrays)


def _require_language(language: str, known: Sequence[str]) -> None:
    if language not in known:
        raise ValueError(f"Unknown language {language!r}. This kernel has: {', '.join(known)}.")
