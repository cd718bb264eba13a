"""The base classes of the GPU backends, and the simulator's own backend.

A GPU driver fails in a process that was forked after the driver started, and a device fault
leaves its process unusable. So all work on a real device runs in a spawned worker, which is
replaced after a fault.
"""

import json
import subprocess
import sys
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from tempfile import TemporaryFile
from typing import Any

from tvm.s_tir import dlight

from mlckit.core import limits
from mlckit.core.backend import (
    EDITED,
    NEEDS_A_DEVICE,
    Backend,
    Call,
    Executable,
    Inspection,
    Outcome,
    ShowProgress,
    Unavailable,
    family_of,
    require_language,
)
from mlckit.core.display import Displayed
from mlckit.core.guard import is_fatal
from mlckit.core.jobs import Remote
from mlckit.core.wire import THIS_PROCESS
from mlckit.gpu import nvrtc, wgsl
from mlckit.gpu import probe as script
from mlckit.gpu.lowering import (
    LANGUAGES,
    OLDEST_ARCH,
    arch_for,
    device_source,
    gpu_target,
    lower,
    prepared_for,
)
from mlckit.gpu.origins import barriers_added
from mlckit.gpu.program import gpu_program
from mlckit.gpu.simulator.run import Simulator
from mlckit.gpu.static_checks import check_shared_limit
from mlckit.ir.findings import Finding, KernelError, Unsupported
from mlckit.ir.kernels import is_tirx
from mlckit.ir.program import Module, function_names, registered_calls
from mlckit.ir.records import Array
from mlckit.native import quote_errors
from mlckit.text import plural

_UNTESTED = "With sanitize=False it runs on the GPU untested, so check a smaller size first."


_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Gpu(Backend):
    """A backend that checks each program on the simulator before running it."""

    is_gpu = True
    inspecting = "simulating the program"

    language: str = "cuda"
    card: str = "the RTX 4060 that the simulator stands for"
    driver: str = ""
    arch: str = OLDEST_ARCH  # to compile CUDA for
    max_shared_bytes: int = 99 * 1024  # for a block, with dynamic shared memory

    def __str__(self) -> str:
        return f"{self.card}; {self.driver}"

    def admit(self, module: Module) -> None:
        lowered = gpu_program(module).lowered
        if findings := check_shared_limit(lowered, self.card, self.max_shared_bytes):
            raise KernelError(findings)

    def inspect(self, call: Call, show_progress: ShowProgress) -> Inspection:
        program = gpu_program(call.module)
        findings_before = program.index_findings(call.given)
        if self.simulated or any(finding.kind != "axis-extent" for finding in findings_before):
            return Inspection(findings_before)  # on the simulator, the run itself tests the rest
        outcome = program.simulate(call.given, call.read_only, show_progress=show_progress)
        findings = [
            replace(finding, advice=f"{finding.advice} {_UNTESTED}")
            if finding.kind == "too-large"
            else finding
            for finding in outcome.findings
        ]
        return Inspection(**vars(replace(outcome, findings=(*findings_before, *findings))))

    def notes(self, module: Module) -> tuple[str, ...]:
        lines = barriers_added(module)
        if not lines:
            return ()
        return (
            f"TVM added {plural(len(lines), 'barrier')} that this kernel does not have, "
            f"the first before:  {lines[0]}\nIt does that for s_tir. A TIRx kernel gets none.",
        )

    def with_source(self, module: Module, text: str) -> Backend:
        """Return a backend that runs edited CUDA. Compiling it now reports its errors at once."""
        try:
            cubin = nvrtc.compile_cubin(text, nvrtc.nearest_arch(arch_for(module, self.arch)))
        except nvrtc.CompileError as error:
            raise ValueError(quote_errors(str(error), text)) from None
        launched = set(function_names(lower(module))) - {"main"}
        if missing := sorted(launched - {each.kernel for each in cubin.resources}):
            raise ValueError(f"It must still define the kernel {', '.join(missing)}.")
        return replace(self, note=EDITED, edit=text)

    def tvm_target(self) -> Any:
        return gpu_target("cuda", self.arch)

    def with_default_schedules(self, kernels: Module) -> Module:
        """Schedule each kernel with dlight's rules, as `tvm.compile` does."""
        rules = dlight.gpu
        kinds = (rules.Matmul, rules.GEMV, rules.Reduction, rules.GeneralReduction, rules.Fallback)
        with gpu_target():
            return dlight.ApplyDefaultSchedule(*(kind() for kind in kinds))(kernels)


class GpuCode(Executable):
    """The source code and resource usage of a GPU function. Neither needs a GPU."""

    def __init__(self, module: Module, backend: Gpu) -> None:
        self.module = module
        self.backend = backend

    def source(self, language: str | None) -> str:
        language = language or self.backend.language
        require_language(language, LANGUAGES)
        if language != "webgpu":
            return device_source(lower(self.module, language), language)
        try:
            return wgsl.source(wgsl.lower(self.module))
        except Unsupported as construct:
            raise KernelError([Finding("unsupported", f"WebGPU cannot run {construct}.")]) from None

    def resources(self, arch: str | None) -> Displayed:
        source = self.backend.edit or self.source("cuda")
        arch = arch or nvrtc.nearest_arch(arch_for(self.module, self.backend.arch))
        return nvrtc.ResourceTable(nvrtc.compile_cubin(source, arch).resources)


class Sim(Gpu):
    """The target "sim", which runs a GPU program on the simulator."""

    name = "sim"
    simulated = True
    inspecting = "testing each index"

    def compile(self, module: Module, quickly: bool = False) -> Executable:
        return SimulatedCode(module, self)

    def results_of(self, call: Call) -> Sequence[Array]:
        # No limit on shared memory or vectors applies: in float64 a program needs more of both.
        if refusal := limits.too_large_to_simulate(call.cost):
            raise KernelError([refusal])
        simulator = Simulator(call.module, lower(call.module, readable=True))
        return simulator.run(call.given, inputs=0).arrays[call.first_result :]


class SimulatedCode(GpuCode):
    """A function whose every call is simulated."""

    def run(self, call: Call) -> Outcome:
        if self.backend.edit:
            raise KernelError([NEEDS_A_DEVICE])
        program = gpu_program(call.module)
        outcome = program.simulate(call.given, call.read_only)
        if not outcome.arrays:
            raise KernelError(outcome.findings)
        if not is_fatal(outcome.findings) and program.cuda_refusal:
            raise KernelError([program.cuda_refusal])
        return outcome


@dataclass(frozen=True)
class RealGpu(Gpu):
    """The base class of a real device's backend. A subclass implements `open` and `load`."""

    by_name: bool = True  # False for the target "gpu", which may fall back on the simulator

    @abstractmethod
    def load(self, module: Module) -> Executable:
        """Compile a function in the device's process. Running it raises DeviceFault on an error."""

    def load_model(self, model: Module) -> Executable | None:
        """Compile a whole model likewise, or return None to run it kernel by kernel."""
        return None

    def for_testing(self) -> Backend:
        return Sim(card=self.card, max_shared_bytes=self.max_shared_bytes)

    def as_any_gpu(self) -> Backend:
        return replace(self, by_name=False, language="cuda")  # "gpu" shows CUDA on every machine

    def fallback(self, findings: Sequence[Finding]) -> Backend | None:
        for finding in findings:
            if finding.is_device_limit and not self.by_name:
                return Sim(note=f"This ran on the simulator. {finding.cause}")
        return None

    def compile(self, module: Module, quickly: bool = False) -> Executable:
        if _in_device_process():
            return self.load(module)
        return _RemoteGpuCode(module, self)

    def compile_model(self, model: Module) -> Executable | None:
        if any(is_tirx(model[name]) for name in function_names(model)):
            return None  # TVM builds a whole model with one pipeline, and TIRx needs its own
        if _in_device_process():
            return self.load_model(model)
        return None if registered_calls(model) else _RemoteGpuCode(model, self)


def without_a_device(module: Module, target: Any) -> tuple[Module, Any, dict[str, bool]] | None:
    """Return the module, TVM target and pass options to compile for a GPU, or None for a CPU.

    Raises KernelError for a function that no GPU could run.
    """
    if family_of(target) == "cpu":
        return None
    Sim().admit(module)
    if isinstance(target, str):
        target = gpu_target("webgpu" if target == "webgpu" else "cuda", arch_for(module))
    module, config = prepared_for(module, target.kind.name)
    return module, target, config


def probe(device: str) -> dict[str, Any]:
    """Return the backend's fields for "CUDA" or "WebGPU". Raises Unavailable without a device.

    They come from `probe.py`, which loads the driver but not TVM, and so answers quickly.
    """
    facts = _facts(device)
    if "cause" in facts:
        raise Unavailable(device, facts["cause"], facts["advice"])
    return facts


def _in_device_process() -> bool:
    """Return whether this process is the worker that may use the driver."""
    return THIS_PROCESS.is_spawned and not THIS_PROCESS.is_confined


@cache
def _facts(device: str) -> dict[str, Any]:
    """Run the probe script once, and return its JSON or the cause of its failure."""
    if THIS_PROCESS.is_confined:
        return {"cause": "no GPU", "advice": "The grader's sandbox has none."}
    # A driver may start a helper that outlives the script. With pipes, we would wait for that too.
    with TemporaryFile() as output, TemporaryFile() as errors:
        command = [sys.executable, script.__file__, device]
        try:
            status = subprocess.call(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                timeout=_PROBE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            advice = f"It gave no answer in {_PROBE_SECONDS} s."
            return {"cause": "the driver fails", "advice": advice}
        printed = errors if status else output
        printed.seek(0)
        lines = printed.read().decode(errors="replace").splitlines()
    if status:
        advice = lines[-1] if lines else f"Loading it gives exit status {status}."
        return {"cause": "the driver fails", "advice": advice}
    return dict(json.loads(lines[-1]))


class _RemoteGpuCode(Remote, GpuCode):
    """A proxy for code that is compiled and run in the device's worker process."""

    def __init__(self, module: Module, backend: RealGpu) -> None:
        Remote.__init__(self, module, backend)
        GpuCode.__init__(self, module, backend)
        self.compile()
