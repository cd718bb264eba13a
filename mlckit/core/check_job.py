"""The side of a check that runs in the worker. It never sees the expected values.

`check_program` lints a program, makes the guarded run of `guard.py`, and yields messages as it
goes. `run_again` and `run_in_float64` are further jobs for the same program, which `checker.py`
asks for only if it needs them.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from mlckit.core import compiling, limits, parts
from mlckit.core.backend import Backend, Call, Inspection, Reordered, backend_classes
from mlckit.core.comparison import Outputs
from mlckit.core.guard import GuardedFunction, Stage, is_fatal
from mlckit.core.jobs import (
    RunRequest,
    Timed,
    raised_by_the_kit,
    reporting_errors,
    reporting_own_errors,
)
from mlckit.core.lint import calls_out, cautions, lint, stores_nothing, wrong_parameters
from mlckit.core.report import Launch
from mlckit.core.sanitizer import sanitize
from mlckit.core.timing import sample_timers
from mlckit.ir import program as programs
from mlckit.ir.blocks import stores_without_axes
from mlckit.ir.findings import Finding, KernelError, Unsupported
from mlckit.ir.program import function_names, is_model, outside_calls
from mlckit.ir.records import Array
from mlckit.ir.signature import in_float64
from mlckit.ir.uses import Uses, read_uses

MAX_CAUTIONS = 3


@dataclass(frozen=True)
class Cautions:
    """A message with notes on declarations that are doubtful, but not yet wrong."""

    notes: tuple[str, ...]
    without_axes: str = ""  # the first statement that has no declared axis around it


@dataclass(frozen=True)
class LiteralOutputs:
    """A message with the outputs of the loops taken literally, without TVM's optimisations."""

    arrays: Sequence[Array]


@dataclass(frozen=True)
class LaunchCounts:
    """A message with the simulator's counts."""

    launches: tuple[Launch, ...]


Message = Stage | Finding | Cautions | LiteralOutputs | LaunchCounts | Outputs | Timed | Uses

# A program that is checked again, on other inputs, then finds its sanitizer already compiled.
_load = lru_cache(maxsize=8)(programs.load)


@dataclass(frozen=True)
class CheckRequest(RunRequest):
    """A program to check, with the shapes that its outputs must have."""

    outputs: Sequence[tuple[tuple[int, ...], str | None]]  # each a shape, and a dtype or None
    is_model: bool = False
    may_call: Sequence[str] | None = None  # the outside functions that are allowed; None for all


def warm_up() -> None:
    """Load, once in the fork server, what each forked child would otherwise load again."""
    compiling.warm_up()
    for entry_point in (
        "error_as_finding",
        "explain_mismatch",
        "check_model",
        "without_device_error",
    ):
        getattr(parts, entry_point)
    list(backend_classes())


def check_program(request: CheckRequest) -> Iterator[Message]:
    """Check a program. Each stage and finding is yielded at once, so a crash loses neither."""
    yield from reporting_errors(_check(request), lambda error: parts.error_as_finding(error))


def _check(request: CheckRequest) -> Iterator[Message]:
    yield Stage("reading the program")
    module = _load(request.saved)
    if request.may_call is not None and (refusal := calls_out(module, request.may_call)):
        raise KernelError([refusal])
    if request.may_call and outside_calls(module) - outside_calls(module, graphs_only=True):
        request = replace(request, sanitize=False)  # it cannot follow those calls
    if request.is_model:
        yield from parts.check_model(module, request)
        return
    if "main" not in function_names(module):
        raise KernelError([Finding("signature", "The program must be TensorIR, and not Relax.")])
    call = replace(request.call_of(module), checking=True)
    function = function_for(call, request)
    yield from review(call, request)
    remember(request, function, call)
    for message in run_and_report(function, call):
        yield message
        if isinstance(message, Outputs):
            yield read_uses(call.module, {})
            if request.backend.is_real_gpu:
                samples = sample_timers({"": function.code.timer(call)}, repeats=3)
                yield Timed(statistics.median(samples[""]))


def review(call: Call, request: CheckRequest) -> Iterator[Message]:
    """Yield what shows without a run. Raises KernelError if a run would be pointless."""
    backend = request.backend
    if refusal := (
        wrong_parameters(call.params, request.inputs, request.outputs, call.updated)
        or backend.needs_a_gpu(call.cost)
        or limits.too_large_to_check(call.cost, request.sanitize)
        or stores_nothing(call.module)
    ):
        raise KernelError([refusal])
    yield from lint(call.module)
    notes = tuple(cautions(call.module))[:MAX_CAUTIONS]
    yield (said := Cautions(notes, next(stores_without_axes(call.module), "")))
    yield from _admit(backend, call)
    if more := backend.notes(call.module):
        yield replace(said, notes=notes + more)


def _admit(backend: Backend, call: Call) -> Iterator[Finding]:
    """Have the backend admit a function.

    If TVM refuses it, first look for a bug that explains why.
    """
    try:
        backend.admit(call.module)
    except KernelError:
        raise
    except (RuntimeError, ValueError):
        # TVM's refusal is often a symptom, as when a reduction across threads has no init.
        with suppress(Unsupported):
            yield from sanitize(call.module, call.given, len(call.given)).findings
        raise


def run_and_report(function: GuardedFunction, call: Call) -> Iterator[Message]:
    """Make the guarded run, and yield its messages. The outputs come last, if they are usable."""
    first = call.first_result
    unread: Sequence[Array] = ()
    reordered: list[Reordered] = []
    for message in function.stages(call):
        if isinstance(message, Stage):
            yield message
            continue
        yield from message.findings
        if message.launches:
            yield LaunchCounts(message.launches)
        unread = [np.asarray(m.any() and m) for m in message.unread] or unread
        reordered += [replace(each, arrays=each.arrays[first:]) for each in message.reordered]
        if isinstance(message, Inspection):
            if message.arrays and not is_fatal(message.findings):
                yield LiteralOutputs(message.arrays[first:])
        elif not _spoils_values(message.findings, function.backend):
            names = [param.name for param in call.params]
            cost = call.cost
            yield Outputs(
                names[first:],
                message.arrays[first:],
                cost.reduction_length,
                cost.arithmetic,
                names[: len(call.given)],
                limits.rough_seconds(cost, function.backend.simulated),
                unread,
                reordered=reordered,
            )


def _spoils_values(findings: Sequence[Finding], backend: Backend) -> bool:
    """Return whether these findings leave the outputs incomplete, and not worth comparing.

    The simulator stops at a finding. Real code runs on, and may still give whole outputs.
    """
    if backend.simulated:
        return is_fatal(findings)
    return any(finding.kind == "unwritten-output" for finding in findings)


@dataclass(frozen=True)
class RerunRequest(RunRequest):
    """A checked program to run on other values. `inputs` only fixes the sizes."""

    others: Sequence[Sequence[Array]]  # the inputs for each run


@dataclass(frozen=True)
class Results:
    """A message with the outputs of one further run."""

    arrays: Sequence[Array]


_latest: dict[object, tuple[GuardedFunction, Call]] = {}


def function_for(call: Call, request: RunRequest) -> GuardedFunction:
    """Return the guarded function for a call, compiled quickly if the run will be short."""
    quickly = request.sanitize and call.cost.statements < limits.SHORT_RUN
    return GuardedFunction(call.module, request.backend, request.sanitize, quickly=quickly)


def remember(request: RunRequest, function: GuardedFunction, call: Call) -> None:
    """Keep a check's compiled function for the jobs that follow it."""
    _latest.clear()
    _latest[_identity(request)] = function, call


def _identity(request: RunRequest) -> object:
    """Return a key for a request's program, backend and sizes."""
    sizes = tuple(array.shape or array.tobytes() for array in request.inputs)
    return request.saved, request.backend, sizes


def rerunner(request: RunRequest) -> Callable[[Sequence[Array]], Sequence[Array]]:
    """Return the program as a function from inputs to outputs, reusing its compiled code."""
    if known := _latest.get(_identity(request)):
        program = known[0].code
        call = known[1]
    elif is_model(module := programs.load(request.saved)):
        program, call = replace(request, sanitize=False).load()
    else:
        call = request.call_of(module)
        program = function_for(call, request).code
    call = replace(call, checking=False, updated=request.updated)
    return lambda inputs: program.run(replace(call, given=inputs)).arrays[call.first_result :]


def run_again(request: RerunRequest) -> Iterator[Results | Finding]:
    """Run the program on each set of other inputs. The results are empty where it raises."""
    yield from reporting_errors(_results_on_others(request))


def _results_on_others(request: RerunRequest) -> Iterator[Results]:
    run = rerunner(request)
    for inputs in request.others:
        try:
            yield Results(run(inputs))
        except Exception as error:  # TVM raises every kind of exception
            if not isinstance(error, KernelError) and raised_by_the_kit(error):
                raise
            yield Results(())


def run_in_float64(request: RunRequest) -> Iterator[Results | Finding]:
    """Run a program in float64, which shows how much of its error is only rounding."""
    yield from reporting_own_errors(_results_in_float64(request))


def _results_in_float64(request: RunRequest) -> Iterator[Results]:
    if request.backend.edit:  # what ran is not this program
        return
    module = programs.load(request.saved)
    backend = request.backend.for_testing()
    call = request.call_of(module)
    wide = Float64Runner(backend, {param.dtype for param in call.params})
    with suppress(Exception):  # then the tolerance follows from the types alone
        results = (
            parts.run_model_in_float64(module, call, wide) if is_model(module) else wide.run(call)
        )
        if wide.differs:
            yield Results(results)


@dataclass
class Float64Runner:
    """Runs functions with their floats widened to float64."""

    backend: Backend
    dtypes: set[str]
    differs: bool = False  # whether anything that ran had a float to widen

    def run(self, call: Call) -> Sequence[Array]:
        if call.in_place:
            raise Unsupported("a kernel that works in place")
        if (module := in_float64(call.module, self.dtypes)) is None:
            raise Unsupported("a program that depends on the bits of its floats")
        self.differs |= not programs.same(module, call.module)
        wide = Call.of(module, ())
        given = [a.astype(p.dtype) for a, p in zip(call.given, wide.params, strict=False)]
        return self.backend.results_of(replace(wide, given=given, updated=call.updated))
