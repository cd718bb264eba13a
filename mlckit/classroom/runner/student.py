"""The job that runs in a student's sandboxed process: run the code, and then call the answers."""

import errno
import inspect
import os
import random
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import mlckit
from mlckit.classroom.runner.shell import (
    DEFERRED,
    AnswerVersions,
    PrintedTooMuch,
    ReplyKey,
    Shell,
    patch_kit,
)
from mlckit.explanations.errors import describe_error
from mlckit.grading.answers import Reply, Request, ask_in_time, timed_out
from mlckit.grading.restrictions import OutOfTime, alarm
from mlckit.ir.findings import Finding
from mlckit.ir.records import Array

ABSENT = Finding("error", "The answer is not defined.")
HANDOUT = ".handout"  # in the scratch folder
SHORT_LIMIT_SECONDS = 1.0  # for a cell that has hung before, and for all once the budget is spent
ROUNDS = 4  # passes over the code; later ones rerun what needed a name from further down

_BUDGET_TIMEOUTS = 10  # the CPU time for all the code, as a multiple of the timeout
_UNDEFINED = re.compile(r"NameError: name '(\w+)'|(\w+) is not defined (?:here|at this point)")
_BAD_NAME_ERRNOS = (
    errno.ENAMETOOLONG,
    errno.EINVAL,
    errno.EILSEQ,
    errno.EEXIST,
    errno.ENOTDIR,
    errno.EISDIR,
    # Windows gives these for a path that is too long, a device name, or a folder.
    *((errno.ENOENT, errno.EACCES) if sys.platform == "win32" else ()),
)


@dataclass(frozen=True)
class SubmissionRequest:
    """The code, files and requests that `run` takes."""

    code: Sequence[tuple[str, float]]  # each cell or statement, and its seconds; 0 leaves it out
    rerun_early: bool  # whether code that needs a name from further down runs again after it
    requests: Sequence[Request]
    done: Sequence[ReplyKey]  # replies that an earlier process gave
    files: dict[str, Array]  # as bytes
    folder: str  # of the file that the code is from
    allows: Sequence[str]
    seed: int
    timeout: float


@dataclass(frozen=True)
class Running:
    """A message that the code at `position` is about to run."""

    position: int


@dataclass(frozen=True)
class Ran:
    """A message that the code has finished, with its error if it failed."""

    error: str = ""
    hung: bool = False
    out_of_memory: bool = False  # the memory may still be held, so the process must restart


@dataclass(frozen=True)
class Asking:
    """A message that an answer is about to be called. Its reply is the next message."""

    slot: ReplyKey


def undefined_name(error: str) -> str | None:
    """Return the name that a Python or TVMScript error reports as undefined, or None."""
    found = _UNDEFINED.search(error)
    return found and found[found.lastindex or 0]


def warm_up() -> None:
    """Do slow one-time work in the fork server: imports, and filling `inspect`'s module cache."""
    for name in DEFERRED:  # so that a student's time limit does not include importing them
        getattr(mlckit, name)
    inspect.getmodule(None, "nowhere")


def run(job: SubmissionRequest) -> Iterator[Running | Ran | Asking | Reply]:
    """Run a file's code, and yield the reply to each request for each version of its answer.

    Each step is announced before it starts, so that the parent knows which one caused a crash.
    """
    handout = Path(HANDOUT).resolve()
    _write_files(job.files, job.folder)
    shell = Shell.start()
    versions = AnswerVersions(shell.user_ns, job.requests, job.timeout)
    shell.after_statement = versions.on_statement
    patch_kit(job.allows, handout, versions)
    random.seed(job.seed)
    np.random.seed(job.seed % 2**32)
    yield from _run_code(shell, job)

    done = set(job.done)
    for slot, reply in versions.checked.items():
        if slot not in done:
            yield from (Asking(slot), reply)
    hung: set[tuple[int, str]] = set()  # its other cases would only hang too
    for position, request in enumerate(job.requests):
        for version, earlier in versions.with_names_restored(request.id).items():
            if (version, position) in done:
                continue
            yield Asking((version, position))
            reply = timed_out(request.id, job.timeout)
            if (version, request.id) not in hung:
                shell.reset_output()
                with versions.restored(earlier):
                    reply = _ask(versions, request, job.timeout)
            if isinstance(reply, Finding) and reply.kind == "timeout":
                hung.add((version, request.id))
            yield reply


def _run_code(shell: Shell, job: SubmissionRequest) -> Iterator[Running | Ran]:
    """Run each piece of code. With `rerun_early`, retry those that hit an undefined name."""
    pending = [position for position, (_, seconds) in enumerate(job.code) if seconds]
    budget_end = time.process_time() + _BUDGET_TIMEOUTS * job.timeout
    for _ in range(ROUNDS if job.rerun_early else 1):
        early = []
        for position in pending:
            code, seconds = job.code[position]
            if time.process_time() >= budget_end:
                seconds = min(seconds, SHORT_LIMIT_SECONDS)
            yield Running(position)
            ran = _execute(shell, code, seconds, job.timeout)
            yield ran
            if undefined_name(ran.error):
                early.append(position)
        pending = early if early != pending else []


def _execute(shell: Shell, code: str, seconds: float, timeout: float) -> Ran:
    """Run one piece of code for at most `seconds`. A timeout's message quotes `timeout`."""
    shell.reset_output()
    try:
        with alarm(seconds):
            result = shell.run_cell(code, store_history=True)
        error = result.error_before_exec or result.error_in_exec
    except (OutOfTime, PrintedTooMuch) as stop:
        error = stop
    match error:
        case None:
            return Ran()
        case OutOfTime():
            return Ran(timed_out("It", timeout).message, hung=True)
        case PrintedTooMuch():
            return Ran(f"It was stopped: {error}.")
    return Ran(describe_error(error), out_of_memory=isinstance(error, MemoryError))


def _ask(versions: AnswerVersions, request: Request, timeout: float) -> Reply:
    if request.id not in versions.answers:
        return ABSENT
    try:
        return ask_in_time(versions.answers[request.id], request, timeout)
    except PrintedTooMuch as limit:
        return Finding("too-large", f"{request.id} was stopped: {limit}.")


def _write_files(files: dict[str, Array], folder: str) -> None:
    """Write the submission's files in the scratch folder, and make `folder` the current one."""
    scratch = Path.cwd()
    for name, data in files.items():
        try:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(data.tobytes())
        except (OSError, ValueError) as error:
            # A file with an invalid name is skipped. Any other error is this machine's.
            if isinstance(error, OSError) and error.errno not in _BAD_NAME_ERRNOS:
                raise OSError(error.errno, error.strerror, str(scratch.parent)) from error
    with suppress(OSError, ValueError):
        Path(folder).mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
    sys.path[:0] = ["", str(Path.cwd()), str(scratch)]
