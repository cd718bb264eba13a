"""Runs a Relax model on any backend: as a whole, or one kernel at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tvm

from mlckit.backends import kept
from mlckit.backends.base import Backend, Call, Executable, Outcome
from mlckit.backends.cpu.native import this_processor
from mlckit.backends.timing import Timer
from mlckit.backends.vm import VirtualMachine, numpy_function
from mlckit.ir import models
from mlckit.ir.calls import outside_calls
from mlckit.ir.in_place import written_inputs
from mlckit.ir.program import Module, function_names, isolate
from mlckit.records.findings import Finding, KernelError
from mlckit.records.params import Array

# Given a kernel's name, its call, and arrays of the shapes that the model expects for its outputs,
# it returns those outputs. It updates the given arrays that the call's `in_place` names.
RunKernel = Callable[[str, Call, Sequence[Array]], Sequence[Array]]

# Given a hook and the kernel's arguments, as TVM's tensors and numbers, it fills the outputs.
HandOver = Callable[[models.Hook, Sequence[Any]], None]

_hand_over_to: ContextVar[HandOver] = ContextVar("hook")


def _require_known_functions(model: Module) -> None:
    """Raise KernelError if the model calls a function that is not registered."""
    for name in registered_calls(model):
        if not tvm.get_global_func(name, allow_missing=True):
            cause = f'The model calls "{name}", but no function is registered under that name.'
            register = f'@tvm.register_global_func("{name}")'
            advice = f"Register one with {register}, or check the spelling."
            raise KernelError([Finding("error", cause, advice=advice)])


def registered_calls(model: Module) -> list[str]:
    """The outside functions of a model that only the process which registered them can call."""
    return sorted(
        name for name in outside_calls(model, graphs_only=True) if not numpy_function(name)
    )


def is_registered_here(module: Module) -> bool:
    """Whether a program calls a packed function that another process may not have."""
    names = (name for name in outside_calls(module) if not numpy_function(name))
    return any(tvm.get_global_func(name, allow_missing=True) for name in names)


def in_function(name: str, finding: Finding) -> Finding:
    return replace(finding, cause=f'In function "{name}": {finding.cause}')


@contextmanager
def naming_function(name: str) -> Iterator[None]:
    """Say which of a model's functions a KernelError comes from."""
    try:
        yield
    except KernelError as error:
        raise KernelError([in_function(name, finding) for finding in error.findings]) from None


class LegalizedModel:
    """A model with a TensorIR kernel for each operator, scheduled for the backend's family."""

    def __init__(self, model: Module, backend: Backend) -> None:
        _require_known_functions(model)
        self.backend, self.module = backend, models.legalized(model, backend.is_gpu)
        self.kernels = {name: isolate(self.module, name) for name in function_names(self.module)}

    def compile(self) -> Executable:
        return self.backend.compile_model(self.module) or KernelByKernel(self)


class HookedModel:
    """Runs a model in TVM's virtual machine, but hands each call of some kernels to Python."""

    def __init__(self, model: Module, kernels: Collection[str], target: Any) -> None:
        diverted, hooks = models.with_hooks(model, kernels)
        for hook in hooks:
            tvm.register_global_func(hook.name, partial(_hand_over, hook), override=True)
        self.graph = VirtualMachine(diverted, target, tvm.cpu(), written_inputs(model))

    @contextmanager
    def handing_over_to(self, hand_over: HandOver) -> Iterator[VirtualMachine]:
        raised: list[BaseException] = []

        def keeping_errors(hook: models.Hook, tensors: Sequence[Any]) -> None:
            try:
                hand_over(hook, tensors)
            except BaseException as error:  # the VM would turn it into a bare RuntimeError
                raised.append(error)
                raise

        token = _hand_over_to.set(keeping_errors)
        try:
            yield self.graph
        except Exception as error:
            raise raised[0] if raised else error from None
        finally:
            _hand_over_to.reset(token)


class KernelByKernel(Executable):
    """Runs a model's graph on the host, and each of its kernels on NumPy's arrays."""

    def __init__(self, model: LegalizedModel) -> None:
        self._model = model
        self._hooked = HookedModel(model.module, model.kernels, tvm.target.Target(this_processor()))
        self._compiled: dict[object, Executable] = {}

    def run(self, call: Call, run_kernel: RunKernel | None = None) -> Outcome:
        """Run the model. With `run_kernel`, that function runs each kernel, not the backend."""
        # A kept input reaches its kernels as itself, so that a device finds its own copy.
        unchanging = ((n, a) for n, a in enumerate(call.given) if kept.is_unchanging(a))
        originals = {self._hooked.graph.tensor(n, array): array for n, array in unchanging}

        def as_array(value: Any) -> Array:
            if not hasattr(value, "numpy"):
                return np.asarray(value)
            return originals[value] if value in originals else value.numpy()

        def hand_over(hook: models.Hook, tensors: Sequence[Any]) -> None:
            arrays, count = list(map(as_array, tensors)), len(tensors) - hook.outputs
            sized = Call.of(self._model.kernels[hook.kernel], arrays)
            inner = replace(sized, given=arrays[:count], in_place=hook.in_place)
            results = (run_kernel or self.run_kernel)(hook.kernel, inner, arrays[count:])
            for tensor, result in zip(tensors[count:], results, strict=True):
                tensor.copyfrom(result)
            for position in hook.in_place:
                tensors[position].copyfrom(arrays[position])

        with self._hooked.handing_over_to(hand_over) as graph:
            return graph.run(call)

    def timer(self, call: Call) -> Timer:
        """Add up the times of the kernels. Handing their arrays over is not timed."""
        timers: list[Timer] = []

        def run_and_keep(name: str, inner: Call, outputs: Sequence[Array]) -> Sequence[Array]:
            timers.append(self._executable(name, inner).timer(inner))
            return self.run_kernel(name, inner, outputs)

        self.run(call, run_and_keep)
        return lambda calls: sum(timer(calls) for timer in timers)

    def run_kernel(self, name: str, call: Call, outputs: Sequence[Array]) -> Sequence[Array]:
        return updating(call, self._executable(name, call).run(call).arrays)

    def _executable(self, name: str, call: Call) -> Executable:
        if (name, call.sizes) not in self._compiled:
            with naming_function(name):
                self._compiled[name, call.sizes] = self._model.backend.compile(call.module)
        return self._compiled[name, call.sizes]


def updating(call: Call, after: Sequence[Array]) -> Sequence[Array]:
    """From all of a call's arrays after its run: update those given in place, and give the rest."""
    for position in call.in_place:
        call.given[position][...] = after[position]
    return after[len(call.given) :]


def _hand_over(hook: models.Hook, *tensors: Any) -> None:
    _hand_over_to.get()(hook, tensors[:-1] if hook.in_place else tensors)
