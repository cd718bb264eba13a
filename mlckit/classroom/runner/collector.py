"""Runs one file in a sandboxed process, and collects the replies of its answers.

The process announces each statement and each request before it starts on it. If the process then
crashes or hangs, the collector knows what was running, and restarts the process without it. A file
is run either as whole cells, as Jupyter does, or as separate top-level statements.
"""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

import mlckit
from mlckit.classroom.intake.cells import Cell
from mlckit.classroom.runner import student
from mlckit.classroom.runner.settings import Settings
from mlckit.classroom.runner.shell import AT_THE_END, VERSIONS, ReplyKey
from mlckit.classroom.runner.student import ABSENT, Asking, Ran, Running, undefined_name
from mlckit.core.wire import Rules
from mlckit.core.worker import Crashed, Killed, OverLimit, Stopped, TimedOut, Worker
from mlckit.explanations.upgrade.source import MAGIC_LINE
from mlckit.grading import READY_MADE
from mlckit.grading.answers import Reply, Request, ran_out_of_memory, timed_out
from mlckit.ir.findings import Finding
from mlckit.text import parse

MAX_RESTARTS = 20  # after code that ends the process
MAX_TIMEOUTS = 40  # for one file, in all

_GRACE_SECONDS = 2  # for the process to interrupt its own code, before it is killed
_GAVE_UP = Finding("timeout", "Too many cells crash, hang or run for long, so grading stopped.")

# These magics are stripped, because they hide a function's source from TVMScript, or hide errors.
_TIMED_CELL = re.compile(r"\A\s*%%(time|capture|prun)\b.*")
_TIMED_LINE = re.compile(r"^([ \t]*(?:\w[\w, ]*= *)?)%time +", re.MULTILINE)
_AT_THE_MARGIN = re.compile(r"^(?=[^\s#)\]}])(?!(?:else|elif|except|finally)\b)", re.MULTILINE)
_STILL_OPEN = re.compile("never closed|unterminated triple|EOF")
_MAX_JOINS = 1000  # for each cell
FILE = "<submission>"

_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Statement:
    """A piece of code that runs as a unit: a whole cell, or one top-level statement."""

    place: str
    code: str
    syntax_error: str = ""


@dataclass
class FailureLog:
    """The failures of a submission's code so far, so that a later run need not repeat them."""

    errors: dict[Statement, str] = field(default_factory=dict)
    seconds: dict[Statement, float] = field(default_factory=dict)  # time limits; 0 skips it
    killed: set[Statement | ReplyKey | None] = field(default_factory=set)  # running at a SIGKILL


@dataclass
class RunMode:
    """One way of running a file."""

    name: str
    code: Sequence[Statement]
    files: dict[str, bytes]
    settings: Settings
    failures: FailureLog
    rerun_early: bool = False
    is_upgraded: bool = False  # whether older spellings in the code were rewritten
    ran_later: list[Statement] = field(default_factory=list, init=False)  # worked only on a rerun


class ReplyCollector:
    """Collects the replies to some requests, and keeps them when the process restarts."""

    def __init__(self, mode: RunMode, requests: Sequence[Request], allows: Sequence[str]) -> None:
        self._mode = mode
        self._failures = mode.failures
        self._settings = mode.settings
        self._requests = requests
        self._allows = allows
        self._replies: dict[ReplyKey, Reply] = {}
        self._current: Statement | ReplyKey | None = None  # what the process is running
        self._errors: dict[Statement, str] = {}  # in this process

    def replies(self) -> dict[ReplyKey, Reply]:
        """Return the reply to each request, for each version of its answer.

        Every request has a reply for the version at the end of the file.
        """
        settings = self._settings
        library = Path(mlckit.__file__).parent / "library"
        hidden = [str(library / name) for name in READY_MADE if f"mk.{name}" not in self._allows]
        worker = Worker(sandbox=Rules(settings.memory_mb, (*settings.secret, *hidden)))
        for _ in range(MAX_RESTARTS + len(self._requests)):
            if self._is_out_of_time(worker) or self._run_process(worker):
                break
        for position, request in enumerate(self._requests):
            reply = self._replies.get((AT_THE_END, position), _GAVE_UP)
            self._replies[AT_THE_END, position] = self._with_cause(reply, request.id)
        return self._replies

    def _is_out_of_time(self, worker: Worker) -> bool:
        return worker.used_seconds > MAX_TIMEOUTS * max(self._settings.timeout, _GRACE_SECONDS)

    def _run_process(self, worker: Worker) -> bool:
        """Run the file in one process, and return whether it finished."""
        mode = self._mode
        timeout = self._settings.timeout
        job = student.SubmissionRequest(
            [(piece.code, self._failures.seconds.get(piece, timeout)) for piece in mode.code],
            mode.rerun_early,
            self._requests,
            list(self._replies),
            {name: np.frombuffer(data, np.uint8) for name, data in mode.files.items()},
            str(PurePosixPath(mode.name).parent),
            self._allows,
            self._settings.seed,
            timeout,
        )
        messages = worker.run(student.run, job, timeout + _GRACE_SECONDS)
        started = False
        self._current = None
        self._errors.clear()
        try:
            with worker, closing(messages):
                for message in messages:
                    self._current = self._handle_message(message)
                    started = True
                    # An answer that ran out of memory may still hold it.
                    out_of_memory = any(message == ran_out_of_memory(r.id) for r in self._requests)
                    if out_of_memory or self._is_out_of_time(worker):
                        return False
        except (Killed, Stopped) as stop:
            if not started:  # none of the student's code has run
                raise
            if not isinstance(stop, Killed):
                self._record_failure(stop)
            elif self._current in self._failures.killed:
                self._record_failure(Crashed("SIGKILL"))
            else:  # a kill may come from outside, so the code is blamed only the second time
                self._failures.killed.add(self._current)
            return False
        return True

    def _handle_message(self, message: object) -> Statement | ReplyKey | None:
        """Handle a message, which may be forged. Return what the process is now running."""
        mode = self._mode
        count = len(self._requests)
        match message, self._current:
            case Running(position), None if position in range(len(mode.code)):
                return mode.code[position]
            case Asking((version, position)), None if version in VERSIONS and 0 <= position < count:
                return version, position
            case Ran(out_of_memory=True), Statement():
                raise OverLimit("over the limit of memory")
            case Ran(error, hung), Statement() as piece:
                if mode.rerun_early and not error and undefined_name(self._errors.get(piece, "")):
                    mode.ran_later.append(piece)
                self._failures.errors[piece] = self._errors[piece] = error[:1000]
                if hung:
                    self._failures.seconds[piece] = student.SHORT_LIMIT_SECONDS
                return None
        if not (isinstance(self._current, tuple) and isinstance(message, Reply)):
            raise Crashed("it handed back something that the grader cannot read")
        self._replies[self._current] = message
        return None

    def _record_failure(self, stop: Stopped) -> None:
        """Record that the process stopped during the current statement or request."""
        current = self._current
        if isinstance(current, Statement):
            self._failures.errors[current] = self._how_it_stopped("It", stop).message
            self._failures.seconds[current] = 0
        elif current:
            version, position = current
            name = self._requests[position].id
            reply = self._replies[current] = self._how_it_stopped(name, stop)
            for other, request in enumerate(self._requests):
                if isinstance(stop, TimedOut) and request.id == name:  # other cases would hang too
                    self._replies.setdefault((version, other), reply)

    def _how_it_stopped(self, who: str, stop: Stopped) -> Finding:
        if isinstance(stop, TimedOut):
            return timed_out(who, self._settings.timeout)
        if isinstance(stop, OverLimit):
            return Finding("too-large", f"{who} was stopped: {stop}.")
        return Finding("crash", f"{who} ended the Python process ({stop!s:.200}).")

    def _with_cause(self, reply: Reply, name: str) -> Reply:
        """If an answer or a name is undefined, blame the failed statement that defines it."""
        undefined = undefined_name(reply.message) if isinstance(reply, Finding) else None
        if reply != ABSENT and not undefined:
            return reply
        wanted = undefined or name
        defines = (
            rf"\b(def|class|as)\s+{wanted}\b|\bimport\b.*(\b{wanted}\b|\*)|\b{wanted}\s*=(?!=)"
        )
        for piece in reversed(self._mode.code):
            why = self._failures.errors.get(piece)
            if why and re.search(defines, piece.code):
                cause = f"{wanted} was never defined, because {piece.place} failed."
                return Finding("error", cause, piece.syntax_error or why)
        return reply


def in_cells(cells: Sequence[Cell]) -> list[Statement]:
    """Return a notebook's cells whole, so that an error ends its cell as it does in Jupyter.

    A script has no cells, so it is split into statements.
    """
    pieces = []
    for cell in cells:
        parts = list(_split_cell(cell))
        whole = len(parts) > 1 and not cell.is_script
        pieces += [Statement(cell.name, _strip_timing_magics(cell.code))] if whole else parts
    return pieces


def in_statements(cells: Sequence[Cell]) -> list[Statement]:
    """Return every top-level statement of the cells separately."""
    return [statement for cell in cells for statement in _split_cell(cell)]


warnings.filterwarnings("ignore", module=FILE)  # such as a student's invalid escape sequences


def _strip_timing_magics(code: str) -> str:
    return _TIMED_LINE.sub(r"\1", _TIMED_CELL.sub("", code))


def _split_cell(cell: Cell) -> Iterator[Statement]:
    """Yield a cell's top-level statements. A cell magic stays whole."""
    if (code := _strip_timing_magics(cell.code)).lstrip().startswith("%%"):
        yield Statement(cell.name, code)
        return
    try:
        yield from _parse_statements(cell.name, code, 0)
    except _UNPARSABLE:
        yield from _split_invalid_cell(cell.name, textwrap.dedent(code))


def _split_invalid_cell(name: str, code: str) -> Iterator[Statement]:
    """Yield the statements of a cell that has a syntax error or an IPython magic.

    The cell is cut at each unindented line, so that the valid statements around an error still run.
    """
    pieces = _AT_THE_MARGIN.split(code)
    line = 0
    start = 0
    joins = 0
    while start < len(pieces):
        end = start + 1
        while end < len(pieces) and pieces[end - 1].startswith("@"):
            end += 1
        text = "".join(pieces[start:end])
        found = first = _parse_leniently(name, text, line)
        # An open string or bracket may continue on an unindented line, so try joining pieces.
        for further in range(end + 1, len(pieces) + 1):
            if not (found and _STILL_OPEN.search(found[0].syntax_error)) or joins > _MAX_JOINS:
                break
            found = _parse_leniently(name, "".join(pieces[start:further]), line)
            joins += 1
            if not (found and found[0].syntax_error):
                first = found
                end = further
        yield from first
        line += sum(piece.count("\n") for piece in pieces[start:end])
        start = end


def _parse_leniently(name: str, text: str, line: int) -> list[Statement]:
    """Split text into statements. If it is not plain Python, return it as one statement."""
    with suppress(*_UNPARSABLE):
        return _parse_statements(name, text, line)
    try:
        if text[:1] not in "%!?":
            parse(MAGIC_LINE.sub(r"\1pass", text), FILE)
    except _UNPARSABLE as error:
        place = f"{name}, line {line + (getattr(error, 'lineno', 1) or 1)}"
        return [Statement(place, text, f"SyntaxError: {getattr(error, 'msg', error)}")]
    return [Statement(f"{name}, line {line + 1}", text)]  # it has magics, which IPython will read


def _parse_statements(name: str, code: str, first_line: int) -> list[Statement]:
    """Split valid Python into top-level statements, with a separate one for each imported name."""
    tree = parse(code, FILE)
    lines = code.split("\n")
    statements = []
    for node in tree.body:
        if hasattr(node, "body"):  # whole lines, with any decorators: TVMScript reads the text
            start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            text = "\n".join(lines[start - 1 : node.end_lineno])
        else:
            start = node.lineno
            text = ast.unparse(node)
        texts = [text]
        if isinstance(node, ast.Import | ast.ImportFrom):  # a missing name must not fail the rest
            prefix = text.removesuffix(", ".join(map(ast.unparse, node.names)))
            texts = [prefix + ast.unparse(name) for name in node.names]
        statements += [Statement(f"{name}, line {first_line + start}", f"{t}\n") for t in texts]
    return statements
