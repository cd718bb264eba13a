"""Calls a student's answer, and returns what it produced as plain data.

This is the only step of grading that runs the student's Python code. When a class is graded it runs
in the student's sandboxed process, so a `Request` and a `Reply` must both be serialisable.
"""

import inspect
import textwrap
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlckit.core.steps import Schedule, read_steps
from mlckit.explanations.errors import describe_error, explain
from mlckit.explanations.guilty_step import SavedSchedule
from mlckit.files import how_to_install
from mlckit.grading import Kind, Network
from mlckit.grading.catalogue import Answer, fingerprint
from mlckit.grading.restrictions import ForbiddenCall, OutOfTime, alarm, call_without
from mlckit.ir import program as programs
from mlckit.ir.findings import Finding
from mlckit.ir.nodes import stores_in
from mlckit.ir.program import (
    Program,
    as_module,
    function_bodies,
    isolate,
    pick_function,
    pick_model,
    save,
)
from mlckit.ir.records import Array

_NOT_STARTED = "Not started yet. The function {} is still the starter, with its TODO."

# NumPy functions that compute with whole arrays, but not always through a ufunc.
_ARRAY_FUNCTIONS = (
    "dot",
    "vdot",
    "inner",
    "outer",
    "tensordot",
    "einsum",
    "multi_dot",
    "correlate",
    "convolve",
)


@dataclass(frozen=True)
class Request:
    """The arguments for one call of an answer. The exercise's kind decides which are used."""

    id: str
    kind: Kind
    starter: str | None  # the starter's fingerprint
    is_model: bool = False  # whether the result should be a Relax model
    forbidden: Sequence[str] = ()  # dotted names that it may not call
    arguments: Sequence[Any] = ()
    refuses: Sequence[Sequence[Any]] = ()  # arguments at which it should raise an error
    start: str = ""  # the saved module that it is given
    network: Network | None = None
    inputs: Sequence[Array] = ()
    outputs: Sequence[Array] = ()  # poisoned, for a NumPy answer to fill


@dataclass(frozen=True)
class MadeProgram:
    """The reply of an answer that returned a program, which `saved` holds in serialised form."""

    saved: str
    trace: tuple[str, ...]  # a Schedule's instructions
    made_by_te: bool = False
    schedule: SavedSchedule | None = None
    refused: tuple[bool, ...] = ()  # for each of the request's `refuses`


@dataclass(frozen=True)
class MadeArrays:
    """The reply of a NumPy answer: its results, and how it used its inputs."""

    outputs: Sequence[Array]
    inputs: Sequence[Array]  # as the answer left them
    element_reads: int
    array_operations: tuple[str, ...] = ()


@dataclass(frozen=True)
class NotAttempted:
    """The reply of an answer that is still the starter code, or is unfinished."""

    why: str


Reply = MadeProgram | MadeArrays | NotAttempted | Finding  # a finding says why there is no result


def timed_out(name: str, seconds: float) -> Finding:
    """Return the finding for code that was stopped at its time limit."""
    cause = f"{name} was stopped after {seconds:g} s."
    return Finding("timeout", cause, advice="Look for an endless loop.")


def ran_out_of_memory(name: str) -> Finding:
    """Return the finding for an answer that raised MemoryError."""
    advice = "Look for a list or an array that grows."
    return Finding("too-large", f"{name} ran out of memory.", advice=advice)


def ask(answer: Answer, request: Request) -> Reply:
    """Call an answer, and return its reply. An exception is returned as a finding."""
    name = request.id
    if programs.is_program(answer) or not callable(answer):
        got = type(answer).__name__
        cause = f"The answer should be the function {name} itself, but is a {got}."
        advice = "Pass the function without calling it, so that it can be tried at several shapes."
        return Finding("signature", cause, advice=advice)
    if _is_starter(answer, request):
        return NotAttempted(_NOT_STARTED.format(name))
    try:
        if request.kind == "numpy":
            return _ask_numpy(answer, request)
        return _ask_for_program(answer, request)
    except _BadAnswer as bad:
        return Finding("signature", f"{name} {bad.args[0]}", advice="".join(bad.args[1:]))
    except ForbiddenCall as refusal:
        return Finding("error", str(refusal), advice="Write that part yourself.")
    except MemoryError:
        return ran_out_of_memory(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, NotImplementedError) or "<class 'ellipsis'>" in str(error):
            return NotAttempted(f"Not finished yet: {name} still has a `...` or a TODO to fill in.")
        found = explain(error)
        place = "" if found and found.quotes_a_line else _failing_line(error, answer)
        return Finding("error", f"{name} raised an error{place}.", describe_error(error, found))


def ask_in_time(answer: Answer, request: Request, seconds: float) -> Reply:
    """Call an answer as `ask` does, but stop it after `seconds`."""
    try:
        with alarm(seconds):
            return ask(answer, request)
    except OutOfTime:
        return timed_out(request.id, seconds)


def torch_model(layers: Sequence[Any]) -> Any:
    """Build a `torch.nn.Sequential` in eval mode from the layers of a `Network`."""
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"This exercise needs PyTorch. {how_to_install('torch')}") from error
    modules = []
    for kind, arguments, weights in layers:
        modules.append(getattr(torch.nn, kind)(**arguments))
        modules[-1].load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return torch.nn.Sequential(*modules).eval()


class _BadAnswer(Exception):
    """The answer has the wrong signature or result. The arguments are the cause and advice."""


def _is_starter(answer: Answer, request: Request) -> bool:
    """Return whether the answer's code is the unchanged starter code."""
    with suppress(OSError, TypeError, SyntaxError):
        code = fingerprint(textwrap.dedent(inspect.getsource(answer)), request.id)
        return code is not None and code == request.starter
    return False


def _failing_line(error: BaseException, answer: Answer) -> str:
    """Return " at:  <code>" for the innermost line of the answer's file in a traceback, or ""."""
    frames = inspect.getinnerframes(error.__traceback__) if error.__traceback__ else []
    file = getattr(getattr(answer, "__code__", None), "co_filename", None)
    lines = [frame.code_context for frame in frames if frame.filename == file]
    line = lines[-1][0].strip() if lines and lines[-1] else ""
    return f" at:  {line}" if line and not line.startswith("@") else ""


def _call(answer: Answer, request: Request, *arguments: Any) -> Any:
    """Call the answer, after checking that it accepts these arguments."""
    try:
        inspect.signature(answer).bind(*arguments)
    except TypeError as error:
        advice = "Keep the parameters that the starter has."
        raise _BadAnswer(f"is called with {len(arguments)} arguments: {error}.", advice) from None
    return call_without(request.forbidden, answer, *arguments)


def _serialise_program(program: Any, request: Request) -> MadeProgram:
    """Convert the program or schedule that an answer returned into a reply."""
    if program is None:
        raise _BadAnswer("returned None.", "End it with `return` and the program.")
    insts = program.trace.insts if hasattr(program, "trace") and program.trace else ()
    trace = tuple(str(inst.kind.name) for inst in insts)
    try:
        if request.is_model:
            if (model := pick_model(as_module(program), None)) is None:
                raise ValueError("It should be a module with a Relax function called main.")
            return MadeProgram(save(model), trace)
        module, name = pick_function(program, None)
    except (TypeError, ValueError) as error:
        raise _BadAnswer("did not return one program.", str(error)) from None
    saved = save(isolate(module, name))
    schedule = SavedSchedule.of(program, name) if isinstance(program, Schedule) else None
    return MadeProgram(saved, trace, made_by_te(module), schedule)


def _ask_for_program(answer: Answer, request: Request) -> Reply:
    """Call an answer that builds a program, or that transforms a schedule or a module."""
    if request.kind == "schedule":
        sch = Schedule(programs.load(request.start))
        _call(answer, request, sch)
        if not read_steps(sch):
            advice = "Apply primitives to the `sch` that the function is given."
            return NotAttempted(f"No steps yet. {advice}")
        return _serialise_program(sch, request)
    if request.kind == "program":
        arguments = request.arguments
    elif network := request.network:
        arguments = [torch_model(network.layers), tuple(network.input_shape)]
    else:
        arguments = [programs.load(request.start)]
    reply = _serialise_program(_call(answer, request, *arguments), request)
    return replace(reply, refused=tuple(_refuses(answer, request, bad) for bad in request.refuses))


def _refuses(answer: Answer, request: Request, arguments: Sequence[Any]) -> bool:
    """Return whether the answer raises its own ValueError, rather than one from inside TVM."""
    try:
        call_without(request.forbidden, answer, *arguments)
    except ValueError as error:
        return bool(str(error)) and explain(error) is None
    except Exception:
        return False
    return False


def _ask_numpy(answer: Answer, request: Request) -> Reply:
    """Call a NumPy answer, which either fills in its last parameters or returns its results."""
    usage = _ArrayUsage()
    inputs = [array.copy().view(_TrackedArray) for array in request.inputs]
    for tracked in inputs:
        tracked.usage = usage
    fills = len(inspect.signature(answer).parameters) == len(inputs) + len(request.outputs)
    outputs = [array.copy() for array in request.outputs] if fills else []
    result = _call(answer, request, *inputs, *outputs)
    if not fills:
        outputs = [np.asarray(part) for part in (result if isinstance(result, tuple) else [result])]
    if any(array.dtype.kind not in "iubf" for array in outputs):
        raise _BadAnswer(f"should return arrays of numbers, but returned {type(result).__name__}.")
    return MadeArrays(outputs, list(map(np.asarray, inputs)), usage.reads, tuple(usage.operations))


@dataclass
class _ArrayUsage:
    """Counts of how a NumPy answer uses its inputs: element by element, or as whole arrays."""

    reads: int = 0  # of single elements
    operations: Counter[str] = field(default_factory=Counter)  # on whole arrays


class _TrackedArray(np.ndarray[Any, Any]):
    """An input array that reports its use. Its views and copies report to the same counts."""

    usage: _ArrayUsage

    def __array_finalize__(self, source: Any) -> None:
        self.usage = getattr(source, "usage", None) or _ArrayUsage()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if not isinstance(item, np.ndarray):
            self.usage.reads += 1
        return item

    def item(self, *index: Any) -> Any:
        self.usage.reads += 1
        return super().item(*index)

    def tolist(self) -> Any:
        self.usage.reads += self.size
        return super().tolist()

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other, out)

    def __array_ufunc__(self, ufunc: Any, method: Any, *operands: Any, **options: Any) -> Any:
        self.usage.operations[ufunc.__name__] += 1
        if "where" in options:
            options["where"] = _untracked(options["where"])
        if "out" in options:
            options["out"] = tuple(map(_untracked, options["out"]))
        return getattr(ufunc, method)(*map(_untracked, operands), **options)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ in _ARRAY_FUNCTIONS:
            self.usage.operations[func.__name__] += 1
        return super().__array_function__(func, types, args, kwargs)


def _untracked(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _TrackedArray) else value


def made_by_te(program: Program) -> bool:
    """Return whether Tensor Expression built a program. Only TVMScript records source lines."""
    return all(store.span is None for store in stores_in(function_bodies(as_module(program))))
