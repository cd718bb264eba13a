"""A program that runs in another process, which its bugs can end without harm to the caller.

That is how a real GPU runs, and how the CPU runs code that the kit cannot see into. The process is
spawned, serves one call after another, and is replaced when it dies. Bound inputs are sent once.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mlckit.backends import kept, limits
from mlckit.backends.arrays import guarded_copy
from mlckit.backends.base import Backend, Call, Executable, Outcome
from mlckit.backends.guarded import RUNNING, Guarded
from mlckit.backends.jobs import RunRequest, reporting_errors, supervised
from mlckit.backends.timing import Timer
from mlckit.ir import program as programs
from mlckit.ir.program import Module
from mlckit.records.findings import Finding, KernelError
from mlckit.records.params import Array
from mlckit.worker.client import Worker

_one_call_at_a_time = threading.Lock()  # a second process would lack the first one's states


@dataclass(frozen=True)
class _Request(RunRequest):
    """Its `inputs` are those that are not kept."""

    numbers: Sequence[int | None] | None = None  # of each kept input; None to compile only
    living: Sequence[int] = ()  # the kept arrays that the caller still has; the others are freed
    timed_calls: int = 0  # with 0, it runs once for its results


@dataclass(frozen=True)
class _Upload(RunRequest):
    """Its one input is to be kept."""

    number: int
    is_state: bool


@dataclass(frozen=True)
class _Lacking:
    numbers: Sequence[int]  # of kept inputs, without which the call was not made


class Remote(Executable):
    """Each request is whole, so a new process can answer it."""

    def __init__(self, module: Module, backend: Backend, sanitize: bool = False) -> None:
        self._request = _Request(programs.save(module), backend, (), sanitize=sanitize)

    def compile(self) -> None:
        self._ask(self._request, {})

    def run(self, call: Call) -> Outcome:
        outcome = self._call(call.given)
        sent = (array.copy() for array in outcome.arrays)  # as sent, they are read-only
        arrays = [*(a if kept.keeping(a) else next(sent) for a in call.given), *sent]
        return replace(outcome, arrays=arrays)

    def timer(self, call: Call) -> Timer:
        return lambda calls: self._call(call.given, calls).seconds

    def _call(self, given: Sequence[Array], timed_calls: int = 0) -> Outcome:
        numbers = [keeping.number if (keeping := kept.keeping(a)) else None for a in given]
        held = {n: array for n, array in zip(numbers, given, strict=True) if n is not None}
        others = [array for array in given if not kept.keeping(array)]
        for arrays in (others, *([array] for array in held.values())):
            if refusal := limits.too_large_to_send(arrays):
                raise KernelError([refusal])
        request = replace(self._request, inputs=others, numbers=numbers, timed_calls=timed_calls)
        return self._ask(replace(request, living=kept.living_numbers()), held)

    def _ask(self, request: _Request, held: dict[int, Array]) -> Outcome:
        seconds = limits.REMOTE_SECONDS
        with _one_call_at_a_time, Worker(sandbox=None, spawn=True) as worker:
            replies = list(supervised(worker, _answer, request, seconds, RUNNING))
            if isinstance(replies[0], _Lacking):
                for number in replies[0].numbers:
                    upload = _upload_of(held[number], request.backend)
                    _raise_findings(list(supervised(worker, _keep, upload, seconds, RUNNING)))
                replies = list(supervised(worker, _answer, request, seconds, RUNNING))
            if not isinstance(replies[0], Outcome) and not request.backend.is_gpu:
                worker.restart()  # the program may have written anywhere
        _raise_findings(replies)
        assert isinstance(replies[0], Outcome)
        return replies[0]


class Isolated(Guarded):
    """A program on the CPU whose calls are made in another process. It is timed in this one."""

    def __init__(self, local: Guarded, module: Module, backend: Backend) -> None:
        self._local = local
        self._remote = Remote(module, backend, sanitize=True)

    def compile(self) -> None:
        self._local.compile()

    def run(self, call: Call) -> Outcome:
        return self._remote.run(call)

    def timer(self, call: Call) -> Timer:
        self.run(call)
        return self._local.timer(call)

    def flops(self, call: Call) -> float:
        return self._local.flops(call)

    def source(self, language: str | None) -> str:
        return self._local.source(language)


def _raise_findings(replies: Sequence[object]) -> None:
    if findings := [reply for reply in replies if isinstance(reply, Finding)]:
        raise KernelError(findings)


def _upload_of(array: Array, backend: Backend) -> _Upload:
    keeping = kept.keeping(array)
    assert keeping is not None
    if keeping.is_state and keeping.was_sent:
        place = "the GPU" if backend.is_gpu else "its process"
        cause = f"What the model wrote to its bound inputs was lost when {place} stopped."
        raise KernelError([Finding("error", cause, advice="Bind them again.")])
    keeping.was_sent = True
    return _Upload("", backend, [array], keeping.number, keeping.is_state)


_held: dict[int, Array] = {}  # in the other process, by their numbers in the caller's


def _keep(upload: _Upload) -> Iterator[Finding]:
    _held[upload.number] = kept.keep(guarded_copy(upload.inputs[0]), upload.is_state)
    yield from ()


def _answer(request: _Request) -> Iterator[Outcome | _Lacking | Finding]:
    yield from reporting_errors(_outcome_of(request))


def _outcome_of(request: _Request) -> Iterator[Outcome | _Lacking]:
    if request.numbers is None:
        request.load()[0].compile()
        yield Outcome()
        return
    for number in _held.keys() - set(request.living):
        del _held[number]
    if lacking := {n for n in request.numbers if n is not None} - _held.keys():
        yield _Lacking(sorted(lacking))
        return
    sent = iter(request.inputs)
    inputs = [next(sent) if number is None else _held[number] for number in request.numbers]
    program, call = replace(request, inputs=inputs).load()
    if request.timed_calls:
        yield Outcome(seconds=program.timer(call)(request.timed_calls))
        return
    outcome = program.run(call)
    arrays = [array for array in outcome.arrays if not kept.keeping(array)]
    if refusal := limits.too_large_to_send(arrays):
        raise KernelError([refusal])
    yield replace(outcome, arrays=arrays)
