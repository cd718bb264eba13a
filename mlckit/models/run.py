"""Runs a Relax model on any backend: as a whole, or one kernel at a time.

TVM's virtual machine always runs the graph. To run the kernels itself, the kit replaces each call
of one with a `Hook`, a packed function that passes the call to Python.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from mlckit.core.arrays import (
    as_tensor,
    binding_of,
    cached_copies,
    can_use_in_place,
    is_unchanging,
    on_device,
)
from mlckit.core.backend import Backend, Call, Executable, Outcome
from mlckit.core.compiling import COMPILE_LOCK, this_processor
from mlckit.core.timing import Timer, tvm_timer, use_every_core
from mlckit.ir.findings import Finding, KernelError, naming_function
from mlckit.ir.nodes import Node, calls_in, key, op_name
from mlckit.ir.program import (
    Module,
    callee_of,
    function_names,
    graph_names,
    isolate,
    numpy_function,
    outside_calls,
    registered_calls,
)
from mlckit.ir.records import Array
from mlckit.ir.signature import tensors_in, written_buffers
from mlckit.ir.uses import data_flow
from mlckit.models.operators import legalized
from mlckit.models.rewriting import find_in_graphs, require_operands_first, rewrite

# Given a kernel's name, its call, and arrays of the shapes that the model expects for its outputs,
# it returns those outputs. It updates the given arrays that the call's `in_place` names.
RunKernel = Callable[[str, Call, Sequence[Array]], Sequence[Array]]

HOOK = "mlckit.kernel"  # see `with_hooks`

_OPAQUE_CALLS = ("call_", "invoke_", "make_closure")
# The operators that the default pipeline handles after LegalizeOps, or without it.
_DISPATCHED = ("sort", "argsort", "topk", "cumsum", "cumprod", "reshape", "shape_", "null_value")
_MAX_CHARACTERS = 1000


class Hook(NamedTuple):
    """A packed function that replaces a kernel in a model, so that Python gets its calls."""

    kernel: str
    outputs: int  # the number of outputs to allocate
    in_place: tuple[int, ...]  # the positions of the inputs that it updates

    @property
    def name(self) -> str:
        return ".".join(map(str, [HOOK, self.kernel, self.outputs, *self.in_place]))


# Given a hook and the kernel's arguments, as TVM's tensors and numbers, it fills the outputs.
HookHandler = Callable[[Hook, Sequence[Any]], None]

_current_handler: ContextVar[HookHandler] = ContextVar("hook")


def _require_known_functions(model: Module) -> None:
    """Raise KernelError if the model calls a function that is not registered."""
    for name in registered_calls(model):
        if not tvm.get_global_func(name, allow_missing=True):
            cause = f'The model calls "{name}", but no function is registered under that name.'
            register = f'@tvm.register_global_func("{name}")'
            advice = f"Register one with {register}, or check the spelling."
            raise KernelError([Finding("error", cause, advice=advice)])


class LegalizedModel:
    """A model with a TensorIR kernel for each operator, scheduled if the backend needs that."""

    def __init__(self, model: Module, backend: Backend) -> None:
        require_operands_first(model)
        _require_known_functions(model)
        self.backend = backend
        self.module = legalized(model)
        if made := set(function_names(self.module)) - set(function_names(model)):
            unscheduled = tvm.IRModule({name: self.module[name] for name in made})
            scheduled = backend.with_default_schedules(unscheduled)
            for name in made:
                self.module.update_func(self.module.get_global_var(name), scheduled[name])
        self.kernels = {name: isolate(self.module, name) for name in function_names(self.module)}

    def compile(self) -> Executable:
        return self.backend.compile_model(self.module) or KernelByKernel(self)


def compile_graph(model: Module, target: Any) -> Any:
    """Compile a legalized model to a library for TVM's virtual machine.

    If TVM refuses an operator or a kernel, this raises a KernelError that names it.
    """
    # For a GPU, the default pipeline would fuse and schedule the kernels again.
    pipeline = relax.get_pipeline("default_build")
    with COMPILE_LOCK:
        try:
            # Given the result itself, TVM would call a C compiler for a model with no kernels.
            return tvm.compile(model, target, relax_pipeline=pipeline).mod
        except RuntimeError:
            if finding := _first_refusal(model, target):
                raise KernelError([finding]) from None
            raise


def _first_refusal(model: Module, target: Any) -> Finding | None:
    """Return a finding for the first call that TVM cannot compile by itself, if there is one."""
    tried = set()
    for binding in find_in_graphs(model, relax.VarBinding):
        if not isinstance(call := binding.value, tvm.ir.Call):
            continue
        kernel = callee_of(call, model)
        try:
            if kernel and kernel not in tried:
                tried.add(kernel)
                tvm.tirx.build(isolate(model, kernel), target)
            elif not kernel and isinstance(call.op, tvm.ir.Op) and _needs_a_kernel(call):
                raise RuntimeError("LegalizeOps makes no kernel for it, with these arguments.")
        except RuntimeError as error:
            what = f'the kernel "{kernel}"' if kernel else f"the operator {op_name(call)}"
            cause = f'TVM cannot compile {what}, which computes "{binding.var.name}".'
            return Finding("error", cause, str(error).strip()[:_MAX_CHARACTERS])
    return None


def _needs_a_kernel(call: Node) -> bool:
    """Return whether an operator is one that the virtual machine cannot run by itself."""
    runs_otherwise = ("FCallPacked", "FLowerBuiltin")
    is_builtin = any(call.op.get_attr(name) is not None for name in runs_otherwise)
    return not (is_builtin or op_name(call).startswith((*_OPAQUE_CALLS, *_DISPATCHED)))


class VirtualMachine(Executable):
    """A model's `main`, compiled for TVM's virtual machine. Threads use it one at a time."""

    def __init__(
        self, model: Module, target: Any, device: Any, written: Set[int] | None = None
    ) -> None:
        """`written` has the positions of the inputs that the model may change, if known."""
        use_every_core()
        self._written = written_inputs(model) if written is None else written
        self._on_host = device == tvm.cpu()
        for name in outside_calls(model):
            if function := numpy_function(name):
                tvm.register_global_func(name, partial(call_numpy, function), override=True)
        self._device = device
        self._in_use = threading.RLock()  # the machine has one set of registers
        with COMPILE_LOCK:
            self._machine = relax.VirtualMachine(compile_graph(model, target), device)

    def run(self, call: Call) -> Outcome:
        with self._in_use:
            arguments = self._upload(call)  # to free them after a GPU's fault would abort
            results = self._machine["main"](*arguments)
            return Outcome(arrays=[*call.given, *_arrays_in(results)])

    def with_last_inputs(self, arrays: Sequence[Array]) -> Callable[..., Any]:
        """Return `main` with these bound arrays as its last inputs. It takes and gives tensors."""
        main = self._machine["main"]
        tensors = [self.tensor(-1, array) for array in arrays]

        def call(*first: Any) -> Any:
            with self._in_use:
                return main(*first, *tensors)

        return call

    def timer(self, call: Call) -> Timer:
        timer = tvm_timer(self._machine, self._device, self._upload(call))

        def alone(calls: int) -> float:
            with self._in_use:
                return timer(calls)

        return alone

    def _upload(self, call: Call) -> list[Any]:
        uploaded = enumerate(cached_copies(call.given, "tensor"))  # hundreds of weights
        return [
            self.tensor(n, call.given[n]) if tensor is None else tensor for n, tensor in uploaded
        ]

    def tensor(self, position: int, array: Array) -> Any:
        """Return an input as a tensor on the device, copying it only if necessary."""
        binding = binding_of(array)
        lend = self._on_host and (
            binding or (position not in self._written and can_use_in_place(array))
        )
        copy = partial(tvm.runtime.tensor, device=self._device)
        return on_device(array, "tensor", as_tensor if lend else copy)


class HookedModel:
    """Runs a model in TVM's virtual machine, but passes each call of some kernels to Python."""

    def __init__(self, model: Module, kernels: Collection[str], target: Any) -> None:
        diverted, hooks = with_hooks(model, kernels)
        for hook in hooks:
            tvm.register_global_func(hook.name, partial(_call_handler, hook), override=True)
        self.graph = VirtualMachine(diverted, target, tvm.cpu(), written_inputs(model))

    @contextmanager
    def with_handler(self, handler: HookHandler) -> Iterator[VirtualMachine]:
        """Give the virtual machine, with `handler` receiving its hooks' calls."""
        raised: list[BaseException] = []

        def keeping_errors(hook: Hook, tensors: Sequence[Any]) -> None:
            try:
                handler(hook, tensors)
            except BaseException as error:  # the VM would turn it into a bare RuntimeError
                raised.append(error)
                raise

        token = _current_handler.set(keeping_errors)
        try:
            yield self.graph
        except Exception as error:
            raise raised[0] if raised else error from None
        finally:
            _current_handler.reset(token)


class KernelByKernel(Executable):
    """Runs a model's graph on the host, and each of its kernels separately on the backend."""

    def __init__(self, model: LegalizedModel) -> None:
        self._model = model
        self._hooked = HookedModel(model.module, model.kernels, tvm.target.Target(this_processor()))
        self._compiled: dict[object, Executable] = {}

    def run(self, call: Call, run_kernel: RunKernel | None = None) -> Outcome:
        """Run the model. If `run_kernel` is given, it runs each kernel in the backend's place."""
        # A kept input reaches its kernels as itself, so that a device finds its own copy.
        unchanging = ((n, a) for n, a in enumerate(call.given) if is_unchanging(a))
        originals = {self._hooked.graph.tensor(n, array): array for n, array in unchanging}

        def as_array(value: Any) -> Array:
            if not hasattr(value, "numpy"):
                return np.asarray(value)
            return originals[value] if value in originals else value.numpy()

        def handler(hook: Hook, tensors: Sequence[Any]) -> None:
            arrays = list(map(as_array, tensors))
            count = len(tensors) - hook.outputs
            sized = Call.of(self._model.kernels[hook.kernel], arrays)
            inner = replace(sized, given=arrays[:count], in_place=hook.in_place)
            results = (run_kernel or self.run_kernel)(hook.kernel, inner, arrays[count:])
            for tensor, result in zip(tensors[count:], results, strict=True):
                tensor.copyfrom(result)
            for position in hook.in_place:
                tensors[position].copyfrom(arrays[position])

        with self._hooked.with_handler(handler) as graph:
            return graph.run(call)

    def timer(self, call: Call) -> Timer:
        """Return a timer that adds up the kernels' times, without the transfers between them."""
        timers: list[Timer] = []

        def run_and_keep(name: str, inner: Call, outputs: Sequence[Array]) -> Sequence[Array]:
            timers.append(self._executable(name, inner).timer(inner))
            return self.run_kernel(name, inner, outputs)

        self.run(call, run_and_keep)
        return lambda calls: sum(timer(calls) for timer in timers)

    def run_kernel(self, name: str, call: Call, outputs: Sequence[Array]) -> Sequence[Array]:
        return apply_in_place_updates(call, self._executable(name, call).run(call).arrays)

    def _executable(self, name: str, call: Call) -> Executable:
        if (name, call.sizes) not in self._compiled:
            with naming_function(name):
                self._compiled[name, call.sizes] = self._model.backend.compile(call.module)
        return self._compiled[name, call.sizes]


def apply_in_place_updates(call: Call, after: Sequence[Array]) -> Sequence[Array]:
    """Copy a run's in-place updates back into the call's arguments, and return its outputs."""
    for position in call.in_place:
        call.given[position][...] = after[position]
    return after[len(call.given) :]


def _call_handler(hook: Hook, *tensors: Any) -> None:
    _current_handler.get()(hook, tensors[:-1] if hook.in_place else tensors)


def with_hooks(model: Module, kernels: Collection[str]) -> tuple[Module, set[Hook]]:
    """Redirect each call of these kernels to a hook, and return the new model and its hooks."""
    hooks = set()

    def divert(builder: Any, call: Node) -> Node | None:
        if not isinstance(call, tvm.ir.Call) or (name := callee_of(call, model)) not in kernels:
            return None
        results = list(tensors_in(call.ty_args[0]))
        places = updated_by(call)
        new = [kind for n, kind in enumerate(results) if not places or places[n] < 0]
        hook = Hook(str(name), len(new), tuple(n for n in places if n >= 0))
        hooks.add(hook)
        if not places:
            return relax.call_dps_packed(hook.name, call.args[1], new)
        # One more output, of one element, since TVM cannot make a call with none.
        new.append(relax.TensorType((1,), "int32"))
        made = builder.emit(relax.call_dps_packed(hook.name, call.args[1], new))
        fresh = (relax.TupleGetItem(made, n) for n in range(hook.outputs))
        parts = [call.args[1].fields[n] if n >= 0 else next(fresh) for n in places]
        return parts[0] if len(parts) == 1 else relax.Tuple(parts)

    diverted = rewrite(model, divert)
    still_called = {str(var.name_hint) for var in find_in_graphs(diverted, tvm.ir.GlobalVar)}
    for name in set(kernels) - still_called:
        del diverted[name]
    return diverted, hooks


def call_numpy(function: np.ufunc, *tensors: Any) -> None:
    """Apply a NumPy ufunc to TVM's tensors. The last tensor receives the result."""
    *inputs, out = tensors
    if len(inputs) != function.nin:
        name = function.__name__
        raise TypeError(f"numpy.{name} takes {function.nin} inputs, not {len(inputs)}.")
    result = np.empty(tuple(out.shape), str(out.dtype))
    out.copyfrom(function(*(tensor.numpy() for tensor in inputs), out=result))


def _arrays_in(result: Any) -> Iterator[Array]:
    """Yield the arrays in a model's result, flattening any tuples."""
    if isinstance(result, tvm_ffi.Array | list | tuple):
        for part in result:
            yield from _arrays_in(part)
    else:
        yield result.numpy() if hasattr(result, "numpy") else np.asarray(result)


def updated_by(call: Node) -> list[int]:
    """Return, for each result of an in-place call, the input that it overwrites, or -1 if none."""
    in_place = op_name(call) == "call_tir_inplace"
    return list(map(int, call.attrs.inplace_indices)) if in_place else []


def written_inputs(model: Module, only_in_place: bool = False) -> frozenset[int]:
    """Return the positions of the inputs that a model may change. A doubtful one is included.

    With `only_in_place`, only `call_tir_inplace` counts.
    """
    written: dict[str, set[int]] = {}

    def positions(name: str) -> set[int]:
        if name not in written:
            func = model[name]
            written[name] = set(range(len(func.params)))  # for a function that calls itself
            written[name] = in_graph(func) if name in graphs else in_kernel(func)
        return written[name]

    def in_kernel(func: Node) -> set[int]:
        buffers = written_buffers(func)
        return {n for n, param in enumerate(func.params) if key(param) in buffers}

    def in_graph(func: Node) -> set[int]:
        # A result can be a view of an operand, so each value stands for all that it comes from.
        written_to = [arg for call in calls_in(func.body) for arg in targets(call)]
        return data_flow(func)(written_to)

    def targets(call: Node) -> list[Node]:
        if kernel := callee_of(call, model):
            changed = set(updated_by(call)) | (set() if only_in_place else positions(kernel))
            fields = getattr(call.args[1], "fields", None)
            return [f for n, f in enumerate(fields) if n in changed] if fields else [call.args[1]]
        if isinstance(call.op, tvm.ir.GlobalVar):
            return [arg for n, arg in enumerate(call.args) if n in positions(op_name(call))]
        is_operator = isinstance(call.op, tvm.ir.Op) and not op_name(call).startswith(_OPAQUE_CALLS)
        return [] if is_operator or only_in_place else list(call.args)

    graphs = graph_names(model)
    return frozenset(positions("main"))
