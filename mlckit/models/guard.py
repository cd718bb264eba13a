"""Guards and checks a model kernel by kernel, as the core does for a single function.

On the CPU, a kernel that is proved safe for all its calls is compiled into the model. The virtual
machine passes each call of the others to Python, which asks that kernel's guard first. On a real
GPU, a call that is not known to be safe is first made on the simulator. `check_model` is a model's
part of `mk.check`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import tvm
from tvm import relax

from mlckit.core import limits, parts
from mlckit.core.arrays import without_states
from mlckit.core.backend import Backend, Call, Executable, Outcome
from mlckit.core.check_job import (
    MAX_CAUTIONS,
    Cautions,
    CheckRequest,
    Float64Runner,
    LaunchCounts,
    Message,
    function_for,
    review,
    run_and_report,
)
from mlckit.core.comparison import Outputs, is_float
from mlckit.core.compiling import CpuCode
from mlckit.core.guard import RUNNING, Guarded, GuardedFunction, Stage, is_fatal, require_declared
from mlckit.core.jobs import reporting_errors
from mlckit.core.lint import misdeclared
from mlckit.core.report import Launch
from mlckit.core.timing import Timer
from mlckit.core.wire import THIS_PROCESS
from mlckit.ir.cost import Cost, count_flops, read_cost
from mlckit.ir.findings import (
    BLOCK_KINDS,
    WARNINGS,
    Finding,
    KernelError,
    in_function,
    naming_function,
)
from mlckit.ir.nodes import op_name
from mlckit.ir.program import Module, callee_of, function_names, is_model
from mlckit.ir.records import Array, Param, count_inputs, describe
from mlckit.ir.signature import parameters, tensors_in
from mlckit.ir.uses import has_data_dependent_accesses, read_uses
from mlckit.models.rewriting import find_in_graphs
from mlckit.models.run import (
    Hook,
    HookedModel,
    KernelByKernel,
    LegalizedModel,
    apply_in_place_updates,
    updated_by,
)
from mlckit.text import numbered


class GuardedModel(Guarded):
    """A model whose every kernel is guarded, as a function that is built alone is."""

    def __init__(self, module: Module, backend: Backend, sanitize: bool) -> None:
        parameters(module)  # raises for a parameter that has no shape
        self._model = LegalizedModel(module, backend)
        self._backend = backend
        self._sanitize = sanitize
        self._functions: dict[str, GuardedFunction] = {}
        for name, kernel in self._model.kernels.items():
            with naming_function(name):
                backend.admit(kernel)
            self._functions[name] = GuardedFunction(kernel, backend, sanitize, name)
        self._sized_functions: dict[object, GuardedFunction] = {}
        self._flops: dict[object, float] = {}  # by the shapes that have gone kernel by kernel
        self._safe_shapes: set[object] = set()  # on a real GPU
        self._whole = self._compile_whole()

    def _compile_whole(self) -> Executable | None:
        """Compile the model as a whole, or return None if it must run kernel by kernel."""
        for name in sorted(called_directly(self._model.module)):
            guard = self._functions[name].guard
            if guard and not guard.is_always_safe(len(parameters(self._model.kernels[name]))):
                cause = (
                    f'The graph calls "{name}" without R.call_tir, so its calls cannot be tested.'
                )
                advice = "Build the model before CallTIRRewrite, or pass sanitize=False."
                raise KernelError([Finding("unsupported", cause, advice=advice)])
        if self._backend.simulated:
            return None
        if self._backend.is_gpu or not self._sanitize:
            return self._model.compile()
        if any(function.is_opaque for function in self._functions.values()):
            return None  # their outputs have to be looked over
        unproved = {
            name: function
            for name, counts in given_counts(self._model.module).items()
            if (function := self._functions[name]).guard
            and not all(map(function.guard.is_always_safe, counts))
        }
        return _WithGuards(self._model, unproved) if unproved else self._model.compile()

    @cached_property
    def _by_kernel(self) -> KernelByKernel:
        return KernelByKernel(self._model)

    @cached_property
    def _is_fixed_by_shapes(self) -> bool:
        is_steered = any(map(has_data_dependent_accesses, self._model.kernels.values()))
        return has_fixed_calls(self._model.module) and not is_steered

    def run(self, call: Call) -> Outcome:
        if self._whole is None:
            return self._run_by_kernel(call)
        if not self._sanitize:
            return self._whole.run(call)
        if self._backend.is_gpu:
            launches = self._try_on_the_simulator(call)
            return replace(self._whole.run(call), launches=launches)
        try:
            return self._whole.run(call)
        except (RuntimeError, TypeError, ValueError) as error:
            if not isinstance(error, KernelError):  # TVM refused a kernel's arguments, perhaps
                self._run_by_kernel(_as_trial(call))
            raise

    def _try_on_the_simulator(self, call: Call) -> tuple[Launch, ...]:
        """Simulate a call, unless its shapes are known to be safe."""
        if _shapes(call.given) in self._safe_shapes:
            return ()
        trial = self._run_by_kernel(_as_trial(call))
        if self._is_fixed_by_shapes and not trial.excused_a_race:
            self._safe_shapes.add(_shapes(call.given))
        return trial.launches

    def timer(self, call: Call) -> Timer:
        if self._whole is None:
            return super().timer(call)
        if self._backend.is_gpu and self._sanitize:
            self.flops(call)  # counting its flops also tests the call
        return self._whole.timer(call)

    def flops(self, call: Call) -> float:
        if _shapes(call.given) not in self._flops:
            self._run_by_kernel(call, for_timing=True)
        return self._flops[_shapes(call.given)]

    def source(self, language: str | None) -> str:
        parts = (f"// {name}\n{each.source(language)}" for name, each in self._functions.items())
        return "\n".join(parts)

    def _run_by_kernel(self, call: Call, for_timing: bool = False) -> Outcome:
        """Run each kernel through its own guard, and count the model's flops."""
        flops: list[int] = []
        launches: list[Launch] = []
        warnings: list[Finding] = []
        excused: list[bool] = []

        def run_kernel(name: str, inner: Call, expected: Sequence[Array]) -> Sequence[Array]:
            with naming_function(name):
                require_declared(inner.params, [*inner.given, *expected])
                outcome = self._function(name, inner, for_timing).run(inner)
            flops.append(count_flops(inner.module))
            launches.extend(outcome.launches)
            excused.append(outcome.excused_a_race)
            warnings.extend(in_function(name, finding) for finding in outcome.findings)
            return apply_in_place_updates(inner, outcome.arrays)

        outcome = self._by_kernel.run(call, run_kernel)
        self._flops[_shapes(call.given)] = sum(flops)
        return replace(
            outcome, findings=tuple(warnings), launches=tuple(launches), excused_a_race=any(excused)
        )

    def _function(self, name: str, call: Call, for_timing: bool) -> GuardedFunction:
        """Return a kernel at this call's sizes, on the simulator if it is a GPU's and fits."""
        wanted = name, call.sizes, for_timing
        if wanted not in self._sized_functions:
            backend = self._backend
            sanitize = self._sanitize
            if backend.is_real_gpu and limits.too_large_to_simulate(call.cost):
                sanitize = sanitize and not for_timing  # as in `GuardedFunction.timer`
            else:
                backend = backend.for_testing()
            self._sized_functions[wanted] = GuardedFunction(call.module, backend, sanitize, name)
        return self._sized_functions[wanted]


class _WithGuards(Executable):
    """A model on the CPU in which some kernels are tested before each call."""

    def __init__(self, model: LegalizedModel, functions: dict[str, GuardedFunction]) -> None:
        self._functions = functions
        self._hooked = HookedModel(model.module, functions, model.backend.tvm_target())
        for function in functions.values():
            function.compile()

    def run(self, call: Call) -> Outcome:
        with self._hooked.with_handler(self._call_kernel) as graph:
            return graph.run(call)

    def timer(self, call: Call) -> Timer:
        timer = self._hooked.graph.timer(call)

        def seconds(calls: int) -> float:
            with self._hooked.with_handler(self._call_kernel):
                return timer(calls)

        return seconds

    def _call_kernel(self, hook: Hook, arguments: Sequence[Any]) -> None:
        function = self._functions[hook.kernel]
        assert function.guard and isinstance(function.code, CpuCode)
        findings = function.guard.inspect(arguments, len(arguments) - hook.outputs).findings
        if findings and is_fatal(findings):
            raise KernelError([in_function(hook.kernel, finding) for finding in findings])
        function.code.function(*arguments)


def _as_trial(call: Call) -> Call:
    return replace(call, given=without_states(call.given))


def _shapes(arrays: Sequence[Array]) -> object:
    return tuple(array.shape for array in arrays)


def given_counts(model: Module) -> dict[str, set[int]]:
    """Return, for each kernel that a model calls, how many inputs it gets at those calls."""
    counts: dict[str, set[int]] = {}
    for call in find_in_graphs(model, tvm.ir.Call):
        if name := callee_of(call, model):
            places = updated_by(call)
            outputs = places.count(-1) if places else len(list(tensors_in(call.ty_args[0])))
            counts.setdefault(name, set()).add(len(model[name].params) - outputs)
    return counts


def called_directly(model: Module) -> set[str]:
    """Return the kernels that a graph calls without `call_tir`, as after CallTIRRewrite."""
    calls = find_in_graphs(model, tvm.ir.Call)
    names = {op_name(call) for call in calls if isinstance(call.op, tvm.ir.GlobalVar)}
    return names & set(function_names(model))


def has_fixed_calls(model: Module) -> bool:
    """Return whether the input shapes alone decide which kernels run, and at which sizes."""
    return not find_in_graphs(model, relax.If, relax.MatchCast)


class _NoResult(Exception):
    """One of a model's kernels failed, so the model cannot go on."""


def check_model(module: Module, request: CheckRequest) -> Iterator[Message]:
    """Check a model in the worker: first each kernel on its real inputs, and then the whole."""
    if not is_model(module):
        raise KernelError([Finding("signature", "The module needs a Relax function called main.")])
    backend = request.backend
    call = Call.of(module, request.inputs)
    if refusal := wrong_model_inputs(call.params, request.inputs):
        raise KernelError([refusal])
    yield Stage("making a kernel for each operator")
    model = LegalizedModel(module, backend)

    each = _KernelChecks(function_names(module), request)
    if request.sanitize or backend.simulated:
        yield Stage("testing each kernel")
        try:
            outcome = KernelByKernel(model).run(call, each.check)
        except _NoResult:
            yield from each.findings
            return
        yield from each.findings
        yield LaunchCounts(tuple(each.launches))
        yield Cautions(tuple(each.notes[:MAX_CAUTIONS]))
    if not backend.simulated:
        yield RUNNING
        outcome = replace(request, sanitize=False).load()[0].run(call)

    results = outcome.arrays[len(call.given) :]
    costs = list(map(read_cost, model.kernels.values()))
    length = max(sum(cost.reduction_length for cost in costs), *(a.size for a in call.given), 1)
    dtypes = sorted({dtype for cost in costs for dtype in cost.arithmetic})
    inputs = [param.name for param in call.params[: len(call.given)]]
    seconds = sum(limits.rough_seconds(c, backend.simulated) for c in each.costs or costs)
    outputs = Outputs(numbered("result", len(results)), results, length, dtypes, inputs, seconds)
    yield wrong_model_results(results, request.outputs) or outputs
    yield read_uses(model.module, {})


class _KernelChecks:
    """Checks each of a model's kernels as a function, on the values that really reach it."""

    def __init__(self, by_the_student: Sequence[str], request: CheckRequest) -> None:
        self._by_the_student = by_the_student
        self._request = replace(request, backend=request.backend.for_testing())
        self.findings: list[Finding] = []
        self.launches: list[Launch] = []
        self.notes: list[str] = []
        self.costs: list[Cost] = []  # of each call

    def check(self, name: str, call: Call, expected: Sequence[Array]) -> Sequence[Array]:
        """Check one call of a kernel, and return its outputs. Raises _NoResult if it has none."""
        wanted = [(array.shape, array.dtype.name) for array in expected]
        request = replace(self._request, inputs=call.given, outputs=wanted)
        function = function_for(call, request)
        self.costs.append(call.cost)
        THIS_PROCESS.send(Stage(f'testing call {len(self.costs)}, of the kernel "{name}"'))

        def messages() -> Iterator[Message]:
            if call.in_place:  # it is meant to change its inputs, and has no result to review
                request.backend.admit(call.module)
                outcome = function.run(call)
                yield LaunchCounts(outcome.launches)
                yield Outputs((), apply_in_place_updates(call, outcome.arrays), 0, ())
            else:
                yield from review(call, request)
                yield from run_and_report(function, replace(call, checking=True))

        for message in list(reporting_errors(messages(), parts.error_as_finding)):
            match message:
                case Finding():
                    self._add(name, message)
                case LaunchCounts():
                    self.launches += [replace(launch, kernel=name) for launch in message.launches]
                case Outputs():  # a model must be right in any order, so go on from an unusual one
                    return message.reordered[0].arrays if message.reordered else message.arrays
        raise _NoResult

    def _add(self, name: str, finding: Finding) -> None:
        """Record a finding, unless it is only about the style of a kernel that TVM wrote."""
        by_tvm = name not in self._by_the_student
        if by_tvm and finding.kind == "unsupported" and not self._request.backend.simulated:
            self.notes.append(f"The sanitizer could not follow TVM's own kernel {name}.")
        elif not (by_tvm and finding.kind in (*BLOCK_KINDS, *WARNINGS)):
            self.findings.append(in_function(name, finding))


def wrong_model_inputs(params: Sequence[Param], inputs: Sequence[Array]) -> Finding | None:
    """Return a finding if a model's parameters do not fit the reference's inputs."""
    params = params[: count_inputs(params)]
    if len(params) != len(inputs):
        names = ", ".join(param.name for param in params)
        return Finding(
            "signature",
            f"The model takes {len(params)} inputs ({names}), but should take {len(inputs)}.",
            "Weights that are parameters count as inputs, until BindParams makes them constants.",
        )
    for param, array in zip(params, inputs, strict=True):
        if not param.fits(array.shape) or param.dtype != array.dtype.name:
            advice = "Check the parameters' shapes and their order."
            return misdeclared("Input", param, array.dtype.name, array.shape, advice)
    return None


def wrong_model_results(results: Sequence[Array], wanted: Sequence[Any]) -> Finding | None:
    """Return a finding if a model's results do not have the wanted shapes and dtypes."""
    got = [describe(array.dtype, array.shape) for array in results]
    usual = results[0].dtype if len(results) == 1 else None
    pairs = zip(wanted, [*results, *[None] * len(wanted)], strict=False)
    expected = [describe(dtype or getattr(r, "dtype", usual), shape) for (shape, dtype), r in pairs]
    if got == expected:
        return None
    cause = f"The model returns {', '.join(got)}, but should return {', '.join(expected)}."
    return Finding("signature", cause, advice="Follow the shapes through mk.show(model).")


def run_model_in_float64(module: Module, call: Call, wide: Float64Runner) -> Sequence[Array]:
    """Run each of a model's kernels in float64, and return the model's precise results.

    The graph passes rounded arrays between kernels, so their bytes are used to look up the precise
    ones.
    """
    precise: dict[bytes, Array] = {}

    def unrounded(array: Array) -> Array:
        return precise.get(array.tobytes(), array).reshape(array.shape)

    def run_kernel(name: str, inner: Call, expected: Sequence[Array]) -> Sequence[Array]:
        results = wide.run(replace(inner, given=list(map(unrounded, inner.given))))
        rounded = [a.astype(e.dtype) for a, e in zip(results, expected, strict=True)]
        pairs = zip(rounded, results, strict=True)
        precise.update({short.tobytes(): full for short, full in pairs if is_float(short)})
        return rounded

    outcome = KernelByKernel(LegalizedModel(module, wide.backend)).run(call, run_kernel)
    return list(map(unrounded, outcome.arrays[len(call.given) :]))
