"""The part of a check that runs in the worker. It never sees the expected values."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from mlckit.checks import limits
from mlckit.checks.errors.explain import reason
from mlckit.checks.evidence import overrun, unwritten_output
from mlckit.checks.lint import bound_to_gpu, calls_out, cautions, lint
from mlckit.checks.model_job import RUNNING, examine_model
from mlckit.checks.sanitizer import sanitize
from mlckit.checks.signature import mismatch
from mlckit.checks.simulation import GpuProgram, unsupported
from mlckit.ir import program
from mlckit.ir.calls import outside_calls
from mlckit.ir.cost import read_cost
from mlckit.ir.lowering import device_source
from mlckit.ir.plain import Unsupported
from mlckit.ir.program import Array, Module
from mlckit.report import Finding, KernelError
from mlckit.runtime import c, native
from mlckit.runtime.cuda import device
from mlckit.runtime.targets import Target
from mlckit.runtime.timing import measure

Message = dict[str, Any]
Events = Iterator[Finding | Message]


def examine(
    saved: str,
    inputs: list[Array],
    outputs: list[Any],
    target: dict[str, str],
    sanitized: bool,
    may_call: list[str] | None,
    is_model: bool,
    edit: str | None,
) -> Iterator[Message]:
    """Yields each stage as it begins and each finding as it is made, so a crash loses neither."""
    try:
        yield {"stage": "reading the program"}
        module = program.load(saved)
        if may_call is not None and (refusal := calls_out(module, may_call)):
            raise KernelError([refusal])
        if may_call and outside_calls(module) - outside_calls(
            module, graphs_only=True
        ):  # allowed, but the sanitizer cannot follow them
            sanitized = False
        arguments = module, inputs, outputs, Target(**target), sanitized
        for item in examine_model(*arguments, _examine) if is_model else _examine(*arguments, edit):
            yield {"finding": asdict(item)} if isinstance(item, Finding) else item
    except KernelError as refusal:
        yield from ({"finding": asdict(finding)} for finding in refusal.findings)
    except Exception as error:  # TVM raises every kind of exception
        yield {
            "finding": asdict(Finding("error", f"TVM cannot run this program.\n{reason(error)}"))
        }


def _examine(
    module: Module,
    inputs: list[Array],
    outputs: list[Any],
    target: Target,
    sanitized: bool,
    edit: str | None = None,
) -> Events:
    if "main" not in program.function_names(module):
        raise KernelError([Finding("signature", "The program must be TensorIR, and not Relax.")])
    module = program.specialize(module, inputs)
    params, cost = program.parameters(module), read_cost(module)
    refusal = (
        mismatch(params, inputs, outputs)
        or (bound_to_gpu(cost) if target.ran_on == "cpu" else None)
        or limits.too_large_to_check(cost, sanitized)
    )
    if refusal:
        yield refusal
        return
    yield from lint(module)
    count = len(inputs)
    yield {"names": [param.name for param in params[count:]], "notes": list(cautions(module))[:3]}
    yield {"rounding": {"length": cost.reduction_length, "dtypes": cost.arithmetic}}

    if edit:
        compiled = load_edit(module, edit, target)
        yield from _run(module, inputs, lambda arrays: compiled.bind(arrays)(), sanitized=False)
    elif target.ran_on == "cpu":
        yield from _on_cpu(module, inputs, target, sanitized, cost.statements < limits.SHORT_RUN)
    else:
        yield from _on_gpu(module, inputs, target.ran_on == "cuda", sanitized)


def load_edit(module: Module, edit: str, target: Target) -> c.Loaded | device.Compiled:
    """`edit` is a library's path on the CPU, and the source for CUDA."""
    if target.ran_on == "cuda":
        return device.Compiled(module, edit)
    return c.Loaded(edit, [param.scalar for param in program.parameters(module)])


def try_edit(saved: str, given: list[Array], edit: str, on: str) -> Iterator[None]:
    module = program.load(saved)
    params = program.parameters(program.specialize(module, given))
    load_edit(module, edit, Target(on)).bind(native.arguments(params, given))()
    yield None


def _stops(findings: Sequence[Finding]) -> bool:
    """Whether a real run could only crash, or give values by luck."""
    return any(finding.kind != "axis-extent" for finding in findings)


def _on_cpu(
    module: Module, inputs: list[Array], target: Target, sanitized: bool, short: bool
) -> Events:
    count = len(inputs)
    if sanitized:
        yield {"stage": "testing each access"}
        try:
            outcome = sanitize(module, inputs, count, short=short)
        except Unsupported as construct:
            yield Finding(
                "unsupported",
                f"The sanitizer cannot follow {construct}, so only the values were compared.\n"
                "Pass sanitize=False to accept that.",
            )
            sanitized = False
        else:
            yield from outcome.findings
            if _stops(outcome.findings):
                return
            yield {"literal": outcome.arrays[count:]}

    yield {"stage": "compiling the program"}
    compiled = (native.compiled_quickly if sanitized and short else native.Compiled)(module, target)
    yield from _run(module, inputs, lambda arrays: compiled.bind(arrays)(), sanitized)


def _on_gpu(module: Module, inputs: list[Array], on_device: bool, sanitized: bool) -> Events:
    try:
        gpu = GpuProgram(module)
    except KernelError:
        raise
    except (RuntimeError, ValueError):
        # TVM's refusal is often a symptom, as when a reduction across threads has no init.
        with suppress(Unsupported):
            yield from sanitize(module, inputs, len(inputs)).findings
        raise
    if sanitized:
        yield {"stage": "testing each index"}
        yield from (faults := gpu.index_faults(inputs))
        if _stops(faults):
            return
    if sanitized or not on_device:
        yield {"stage": "simulating the program"}
        try:
            result = gpu.simulate(inputs, len(inputs))
        except Unsupported as construct:
            yield unsupported(construct)
        else:
            yield from result.findings
            yield {"launches": [asdict(launch) for launch in result.launches]}
            if _stops(result.findings):
                return
            if not on_device:
                device_source(gpu.lowered)  # what CUDA cannot express must not pass here either
                yield {"outputs": result.arrays[len(inputs) :]}
    if on_device:
        yield {"stage": "compiling the program"}
        compiled = device.Compiled(gpu.module)
        try:
            yield from _run(gpu.module, inputs, compiled.run, sanitized)
            timer = compiled.timer(native.arguments(program.parameters(module), inputs))
            yield {"seconds": statistics.median(measure({"": timer}, repeats=3)[""])}
        except RuntimeError as error:
            yield Finding("crash", f"The GPU stopped with an error.\n{reason(error)}")


def _run(
    module: Module, inputs: list[Array], call: Callable[[list[Array]], object], sanitized: bool
) -> Events:
    yield {"stage": RUNNING}
    params, count = program.parameters(module), len(inputs)
    arrays = native.arguments(params, inputs)
    call(arrays)
    for param, array in zip(params, arrays, strict=True):
        if native.overran(array):
            yield overrun(param.name, sanitized)
    for param, before, after in zip(params, inputs, arrays, strict=False):
        if before.tobytes() != after.tobytes():
            yield Finding(
                "input-modified",
                f"The program changes its input {param.name}.\n"
                "Write to an output or a scratch buffer.",
            )
    for param, array in zip(params[count:], arrays[count:], strict=True):
        # Any one-byte value could be a real result, so there the comparison has to decide.
        if array.itemsize > 1 and (missing := native.still_poisoned(array)).any():
            yield unwritten_output(param.name, missing)
            return
    yield {"outputs": arrays[count:]}
