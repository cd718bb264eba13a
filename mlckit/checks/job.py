"""The part of a check that runs in the worker. It never sees the expected values."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from mlckit.checks import limits
from mlckit.checks.evidence import unwritten_output
from mlckit.checks.lint import bound_to_gpu, cautions, lint
from mlckit.checks.sanitizer import sanitize
from mlckit.checks.signature import mismatch
from mlckit.ir import program
from mlckit.ir.cost import read_cost
from mlckit.ir.plain import Unsupported
from mlckit.ir.program import Array, Module
from mlckit.report import Finding
from mlckit.runtime import native
from mlckit.runtime.targets import Target

Message = dict[str, Any]


def examine(
    saved: str, inputs: list[Array], outputs: list[Any], target: dict[str, str], sanitized: bool
) -> Iterator[Message]:
    """Yields each stage as it begins and each finding as it is made, so a crash loses neither."""
    try:
        yield {"stage": "reading the program"}
        module = program.load(saved)
        for item in _examine(module, inputs, outputs, Target(**target), sanitized):
            yield {"finding": asdict(item)} if isinstance(item, Finding) else item
    except Exception as error:  # TVM raises every kind of exception
        yield {
            "finding": asdict(Finding("error", f"TVM cannot run this program.\n{reason(error)}"))
        }


def reason(error: BaseException) -> str:
    """An exception in a few lines. TVM puts its reason after a dump of the whole program."""
    text = str(error).rpartition("Error message: ")[2].strip()
    lines = [line[:300] for line in text.splitlines() if line.strip()][:6]
    return f"{type(error).__name__}: " + "\n".join(lines)


def _examine(
    module: Module, inputs: list[Array], outputs: list[Any], target: Target, sanitized: bool
) -> Iterator[Finding | Message]:
    module = program.specialize(module, inputs)
    params, cost = program.parameters(module), read_cost(module)
    refusal = (
        mismatch(params, inputs, outputs)
        or bound_to_gpu(cost)
        or limits.too_large_to_check(cost, sanitized)
    )
    if refusal:
        yield refusal
        return
    yield from lint(module)
    count = len(inputs)
    yield {"names": [param.name for param in params[count:]], "notes": list(cautions(module))[:3]}
    yield {"rounding": {"length": cost.reduction_length, "dtypes": cost.arithmetic}}

    if sanitized:
        yield {"stage": "testing each access"}
        try:
            outcome = sanitize(module, inputs, count)
        except Unsupported as construct:
            yield Finding(
                "unsupported",
                f"The sanitizer cannot follow {construct}, so only the values were compared.\n"
                "Pass sanitize=False to accept that.",
            )
        else:
            yield from outcome.findings
            if any(finding.kind != "axis-extent" for finding in outcome.findings):
                return  # the real run could only crash, or give values by luck
            yield {"literal": outcome.arrays[count:]}

    yield {"stage": "compiling the program"}
    compiled = native.Compiled(module, target)
    yield {"stage": "running the program"}
    arrays = [*map(native.copy, inputs), *map(native.poisoned, params[count:])]
    compiled.bind(arrays)()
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
