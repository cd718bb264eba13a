"""A model whose every kernel is guarded, as a function that is built alone is.

On the CPU, a kernel that is proved safe for all its calls is compiled into the model. The virtual
machine hands each call of the others to Python, which asks the kernel's guard first. On a real GPU,
a call that has not been shown to be safe is first made on the simulator, kernel by kernel.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mlckit.backends import kept, limits
from mlckit.backends.base import Backend, Call, Executable, Outcome
from mlckit.backends.cpu.native import CpuCode
from mlckit.backends.guard import is_fatal, require_declared
from mlckit.backends.guarded import Guarded, GuardedFunction
from mlckit.backends.models import (
    HookedModel,
    KernelByKernel,
    LegalizedModel,
    in_function,
    naming_function,
    updating,
)
from mlckit.backends.timing import Timer
from mlckit.ir import models
from mlckit.ir.flops import count_flops
from mlckit.ir.program import Module
from mlckit.ir.signature import parameters
from mlckit.ir.uses import is_steered_by_data
from mlckit.records.findings import Finding, KernelError
from mlckit.records.launches import Launch
from mlckit.records.params import Array


class GuardedModel(Guarded):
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
        for name in sorted(models.called_directly(self._model.module)):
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
            for name, counts in models.given_counts(self._model.module).items()
            if (function := self._functions[name]).guard
            and not all(map(function.guard.is_always_safe, counts))
        }
        return _WithGuards(self._model, unproved) if unproved else self._model.compile()

    @cached_property
    def _by_kernel(self) -> KernelByKernel:
        return KernelByKernel(self._model)

    @cached_property
    def _follows_from_shapes(self) -> bool:
        is_steered = any(map(is_steered_by_data, self._model.kernels.values()))
        return models.has_fixed_calls(self._model.module) and not is_steered

    def run(self, call: Call) -> Outcome:
        if self._whole is None:
            return self._step_through(call)
        if not self._sanitize:
            return self._whole.run(call)
        if self._backend.is_gpu:
            launches = self._try_on_the_simulator(call)
            return replace(self._whole.run(call), launches=launches)
        try:
            return self._whole.run(call)
        except (RuntimeError, TypeError, ValueError) as error:
            if not isinstance(error, KernelError):  # TVM refused a kernel's arguments, perhaps
                self._step_through(_as_trial(call))
            raise

    def _try_on_the_simulator(self, call: Call) -> tuple[Launch, ...]:
        if _shapes(call.given) in self._safe_shapes:
            return ()
        trial = self._step_through(_as_trial(call))
        if self._follows_from_shapes and not trial.excused_a_race:
            self._safe_shapes.add(_shapes(call.given))
        return trial.launches

    def timer(self, call: Call) -> Timer:
        if self._whole is None:
            return super().timer(call)
        if self._backend.is_gpu and self._sanitize:
            self.flops(call)  # which tests the call first
        return self._whole.timer(call)

    def flops(self, call: Call) -> float:
        if _shapes(call.given) not in self._flops:
            self._step_through(call, for_timing=True)
        return self._flops[_shapes(call.given)]

    def source(self, language: str | None) -> str:
        parts = (f"// {name}\n{each.source(language)}" for name, each in self._functions.items())
        return "\n".join(parts)

    def _step_through(self, call: Call, for_timing: bool = False) -> Outcome:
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
            return updating(inner, outcome.arrays)

        outcome = self._by_kernel.run(call, run_kernel)
        self._flops[_shapes(call.given)] = sum(flops)
        return replace(
            outcome, findings=tuple(warnings), launches=tuple(launches), excused_a_race=any(excused)
        )

    def _function(self, name: str, call: Call, for_timing: bool) -> GuardedFunction:
        """One of the model's functions at this call's sizes, where it is safe to try if it fits."""
        wanted = name, call.sizes, for_timing
        if wanted not in self._sized_functions:
            backend, sanitize = self._backend, self._sanitize
            if backend.is_real_gpu and limits.too_large_to_simulate(call.cost):
                sanitize = sanitize and not for_timing  # as in `GuardedFunction.timer`
            else:
                backend = backend.for_testing()
            self._sized_functions[wanted] = GuardedFunction(call.module, backend, sanitize, name)
        return self._sized_functions[wanted]


class _WithGuards(Executable):
    """A model on the CPU, in which some kernels are tested before each call."""

    def __init__(self, model: LegalizedModel, functions: dict[str, GuardedFunction]) -> None:
        self._functions = functions
        self._hooked = HookedModel(model.module, functions, model.backend.tvm_target())
        for function in functions.values():
            function.compile()

    def run(self, call: Call) -> Outcome:
        with self._hooked.handing_over_to(self._call_kernel) as graph:
            return graph.run(call)

    def timer(self, call: Call) -> Timer:
        timer = self._hooked.graph.timer(call)

        def seconds(calls: int) -> float:
            with self._hooked.handing_over_to(self._call_kernel):
                return timer(calls)

        return seconds

    def _call_kernel(self, hook: models.Hook, arguments: Sequence[Any]) -> None:
        function = self._functions[hook.kernel]
        assert function.guard and isinstance(function.code, CpuCode)
        findings = function.guard.inspect(arguments, len(arguments) - hook.outputs).findings
        if findings and is_fatal(findings):
            raise KernelError([in_function(hook.kernel, finding) for finding in findings])
        function.code.function(*arguments)


def _as_trial(call: Call) -> Call:
    return replace(call, given=kept.for_a_trial(call.given))


def _shapes(arrays: Sequence[Array]) -> object:
    return tuple(array.shape for array in arrays)
