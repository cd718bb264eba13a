"""The worker's part in checking a model: each kernel is checked on the values that reach it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm

from mlckit.ir import models, program
from mlckit.ir.calls import outside_calls
from mlckit.ir.cost import read_cost
from mlckit.ir.program import Array, Module, Param, describe
from mlckit.report import BLOCK_KINDS, Finding, KernelError
from mlckit.runtime import vm
from mlckit.runtime.targets import Target, resolve

Events = Iterator[Finding | dict[str, Any]]
Examine = Callable[[Module, list[Array], list[Any], Target, bool], Events]  # for one kernel

RUNNING = "running the program"


class _Stop(Exception):
    """A kernel has no result to go on with."""


def in_function(name: str, finding: Finding) -> Finding:
    return replace(finding, message=f'In function "{name}": {finding.message}')


def unknown_functions(model: Module) -> Finding | None:
    for name in sorted(outside_calls(model, graphs_only=True)):
        if not vm.numpy_function(name) and not tvm.get_global_func(name, allow_missing=True):
            return Finding(
                "error",
                f'The model calls "{name}", but no function is registered under that name.\n'
                f'Register one with @tvm.register_global_func("{name}"), or check the spelling.',
            )
    return None


def examine_model(
    model: Module,
    inputs: list[Array],
    outputs: list[Any],
    target: Target,
    sanitized: bool,
    examine: Examine,
) -> Events:
    if "main" not in models.graph_names(model):
        raise KernelError([Finding("signature", "The module needs a Relax function called main.")])
    params = models.parameters(model)
    if refusal := _wrong_inputs([p for p in params if not p.written], inputs) or unknown_functions(
        model
    ):
        raise KernelError([refusal])
    yield {"stage": "making a kernel for each operator"}
    lowered = models.legalized(model, for_gpu=target.ran_on != "cpu")
    costs = [read_cost(program.isolate(lowered, name)) for name in program.function_names(lowered)]
    length = max(sum(cost.reduction_length for cost in costs), *(array.size for array in inputs), 1)
    yield {
        "rounding": {"length": length, "dtypes": sorted({d for c in costs for d in c.arithmetic})}
    }

    results: list[Array] = []
    if sanitized or target.ran_on == "sim":
        yield {"stage": "testing each kernel"}
        each = _EachKernel(
            model, lowered, resolve("cpu" if target.ran_on == "cpu" else "sim"), sanitized, examine
        )
        try:
            results = vm.Stepwise(lowered).run(inputs, each.run)
        except _Stop:
            yield from each.findings
            return
        yield from each.findings
        yield {"launches": each.launches, "notes": each.notes[:3]}
    if target.ran_on != "sim":
        yield {"stage": RUNNING}
        results = vm.Compiled(lowered, target).run(inputs)
    yield _wrong_results(results, outputs) or {
        "outputs": results,
        "names": ["result" + f"{n}" * (len(results) > 1) for n in range(len(results))],
    }


class _EachKernel:
    def __init__(
        self, model: Module, lowered: Module, target: Target, sanitized: bool, examine: Examine
    ) -> None:
        self.findings: list[Finding] = []
        self.launches: list[Any] = []
        self.notes: list[str] = []
        self._own, self._lowered = program.function_names(model), lowered
        self._target, self._sanitized, self._examine = target, sanitized, examine

    def run(self, name: str, arrays: list[Array], count: int) -> Sequence[Array]:
        kernel = program.specialize(program.isolate(self._lowered, name), arrays)
        wanted, outputs = [(array.shape, array.dtype.name) for array in arrays[count:]], None
        try:
            events = list(
                self._examine(kernel, arrays[:count], wanted, self._target, self._sanitized)
            )
        except KernelError as refusal:
            events = list(refusal.findings)
        for event in events:
            if not isinstance(event, Finding):
                outputs = event.get("outputs", outputs)
                self.launches += [row | {"kernel": name} for row in event.get("launches", ())]
            elif name in self._own or (event.severity == "error" and event.kind not in BLOCK_KINDS):
                # TVM wrote the other kernels, so their style is not the student's to mend.
                if (
                    event.kind == "unsupported"
                    and name not in self._own
                    and self._target.ran_on == "cpu"
                ):
                    self.notes.append(f"The sanitizer could not follow TVM's own kernel {name}.")
                else:
                    self.findings.append(in_function(name, event))
        if outputs is None:
            raise _Stop
        return list(outputs)


def _wrong_inputs(params: list[Param], inputs: list[Array]) -> Finding | None:
    if len(params) != len(inputs):
        names = ", ".join(param.name for param in params)
        return Finding(
            "signature",
            f"The model takes {len(params)} inputs ({names}), but should take {len(inputs)}.\n"
            "Weights that are parameters count as inputs, until BindParams makes them constants.",
        )
    for param, array in zip(params, inputs, strict=True):
        sizes = zip(param.shape, array.shape, strict=False)
        fits = all(isinstance(declared, str) or declared == size for declared, size in sizes)
        if not fits or (len(param.shape), param.dtype) != (array.ndim, array.dtype.name):
            return Finding(
                "signature",
                f"Input {param.name} is declared {describe(param.dtype, param.shape)}, but should "
                "be "
                f"{describe(array.dtype, array.shape)}.\nCheck the parameters' shapes and their "
                "order.",
            )
    return None


def _wrong_results(results: list[Array], wanted: list[Any]) -> Finding | None:
    got = [describe(array.dtype, array.shape) for array in results]
    usual = results[0].dtype if len(results) == 1 else None
    pairs = zip(wanted, [*results, *[None] * len(wanted)], strict=False)
    expected = [
        describe(dtype or getattr(r, "dtype", usual), tuple(shape)) for (shape, dtype), r in pairs
    ]
    if got == expected:
        return None
    return Finding(
        "signature",
        f"The model returns {', '.join(got)}, but should return {', '.join(expected)}.\n"
        "Follow the shapes through mk.show(model).",
    )
