"""The environment that a student's code sees in the grader: an IPython shell and a patched `mk`.

The shell displays nothing and starts no other program. The kit's slow calls are deferred until
their results are used, and its solutions and ready-made programs are blocked.

A notebook may redefine an answer, or a name that the answer uses, so an answer has several
versions. `AnswerVersions` tracks them, and the best one counts.
"""

import builtins
import functools
import hashlib
import inspect
import io
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NoReturn

from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.profiledir import ProfileDir
from IPython.utils.text import SList
from lazy_object_proxy import Proxy
from traitlets.config import Config

import mlckit
from mlckit.core.steps import Schedule
from mlckit.grading import READY_MADE
from mlckit.grading.answers import Reply, Request, ask, timed_out
from mlckit.grading.catalogue import Answer, ExerciseError, find
from mlckit.grading.exercise import Exercise
from mlckit.grading.restrictions import ForbiddenStub, OutOfTime

MAX_PRINTED = 5 * 10**6  # characters, for each cell and each answer

_DISPLAY_ONLY = ("matplotlib", "config", "load_ext", "reload_ext", "autoreload", "aimport")
_REPEATS = re.compile(r"\A(\s*-[nr] ?\d+)*")

# `mk.build` is not among them, since code may depend on whether it raises.
DEFERRED = (
    "show",
    "steps",
    "passes",
    "accesses",
    "threads",
    "playground",
    "explore",
    "progress",
    "check",
    "bench",
    "profile",
    "roofline",
    "tune",
)

Names = dict[str, Any]

# The versions of an answer: as it is at the end of the notebook; at its last check; at the last
# check of a function with another name; and, in the rest, before a name that it uses was rebound.
AT_THE_END, CHECKED, CHECKED_BY_ANOTHER_NAME, BEFORE_A_REUSE = range(4)
VERSIONS = range(BEFORE_A_REUSE + 4)
ReplyKey = tuple[int, int]  # a version, and the position of a request


class PrintedTooMuch(BaseException):
    """The output limit was reached. As a BaseException, it escapes `except Exception`."""


class Shell(InteractiveShell):  # type: ignore[misc]
    """An IPython shell that shows no output, and ignores shell commands and display magics."""

    after_statement: Callable[[], None]

    @classmethod
    def start(cls) -> "Shell":
        """Create the shell. Call this only once in a process."""
        settings = Config({"HistoryManager": {"enabled": False}})
        # A profile with a location would copy files and their modes, which the sandbox forbids.
        places = {"ipython_dir": tempfile.gettempdir(), "profile_dir": ProfileDir()}
        shell: Shell = cls.instance(config=settings, compiler_class=_Compiler, **places)
        shell.display_formatter.format = lambda *arguments, **options: ({}, {})
        shell.magics_manager.magics["line"] |= dict.fromkeys(_DISPLAY_ONLY, shell._ignore)
        timeit = shell.find_line_magic("timeit")

        def run_once(line: str, cell: str | None = None) -> object:
            return timeit(_REPEATS.sub("-n1 -r1 ", line, count=1), cell)

        shell.register_magic_function(run_once, "line_cell", "timeit")
        vars(builtins)["print"] = _print
        return shell

    def reset_output(self) -> None:
        """Give the next cell or answer a full allowance of printed text."""
        sys.stdout = sys.stderr = _DiscardingStream()
        getattr(self.history_manager, "outputs", {}).clear()  # IPython 9 keeps a copy

    def run_cell(self, *arguments: Any, **options: Any) -> Any:
        # IPython adds a global for each cell's text, and TVMScript copies them all as it parses.
        self.user_ns.pop(f"_i{self.execution_count - 1}", None)
        return super().run_cell(*arguments, **options)

    async def run_code(self, *arguments: Any, **options: Any) -> object:
        failed = await super().run_code(*arguments, **options)
        self.after_statement()
        return failed

    def getoutput(self, *arguments: object, **options: object) -> Any:
        return SList()

    def _ignore(self, *arguments: object, **options: object) -> None:
        pass

    system = ask_exit = init_virtualenv = _ignore
    showtraceback = showsyntaxerror = showindentationerror = _ignore


class Deferred(Proxy):  # type: ignore[misc]
    """A proxy for a function's result, which calls the function when it is first used."""

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def deferring(function: Callable[..., object]) -> Callable[..., Deferred]:
    """Wrap a function so that each call returns a `Deferred` instead of running at once."""

    @wraps(function)
    def call(*arguments: object, **options: object) -> Deferred:
        return Deferred(partial(function, *_snapshot(arguments), **_snapshot(options)))

    return call


class AnswerVersions:
    """Tracks each answer as a notebook runs, so that its earlier versions can be graded too."""

    def __init__(self, namespace: Names, requests: Sequence[Request], timeout: float) -> None:
        self._namespace = namespace
        self._requests = requests
        self._timeout = timeout
        self._ids = {request.id for request in requests}
        self.answers: Names = {}  # the last definition of each
        self.checked: dict[ReplyKey, Reply] = {}
        self._used: dict[str, Names] = {}  # by answer: the globals that it mentions
        self._replaced: dict[str, Names] = {}  # by answer: the old values of rebound globals

    def on_check(self, exercise: str, answer: Any) -> None:
        """Record an answer's replies when the notebook checks it, before later cells change it."""
        named = answer is self._namespace.get(exercise)
        version = CHECKED if named else CHECKED_BY_ANOTHER_NAME
        timeout_reply = None
        for position, request in enumerate(self._requests):
            if request.id == exercise:
                try:
                    reply = timeout_reply or ask(answer, request)
                except OutOfTime:
                    reply = timeout_reply = timed_out(exercise, self._timeout)
                self.checked[version, position] = reply

    def on_statement(self) -> None:
        """Record new definitions of the answers, and any rebinding of the globals that they use."""
        for name in self._ids:
            value = self._namespace.get(name)
            previous = self.answers.get(name)
            # `conv2d = conv2d(...)` further down reuses the name, and defines no new answer.
            is_new = name in self._namespace and value is not previous
            if is_new and (_is_function(value) or not _is_function(previous)):
                self.answers[name] = value
                self._used[name] = {}
                self._replaced[name] = {}
            if name in self.answers:
                for used, old in self._used[name].items():
                    if self._namespace.get(used) is not old:
                        self._replaced[name].setdefault(used, old)
                self._used[name] = self.globals_of(self.answers[name])

    def with_names_restored(self, exercise: str) -> dict[int, Names]:
        """Return the globals to restore for each version of an answer.

        The versions restore no globals, then all that were rebound, and then each of those alone.
        """
        replaced = self._replaced.get(exercise, {})
        alone = [{name: old} for name, old in replaced.items()] if len(replaced) > 1 else []
        earlier = zip(VERSIONS[BEFORE_A_REUSE:], filter(None, [replaced, *alone]), strict=False)
        return {AT_THE_END: {}} | dict(earlier)

    def globals_of(self, function: Any) -> Names:
        """Return the globals that a function refers to, directly or through other functions."""
        found: Names = {}
        function = function.func if type(function) is functools.partial else function
        codes = [function.__code__] if type(function) is FunctionType else []
        for code in codes:
            codes += [inner for inner in code.co_consts if type(inner) is CodeType]
            for name in code.co_names:
                if name in self._namespace and name not in found:
                    found[name] = value = self._namespace[name]
                    if type(value) is FunctionType:
                        codes.append(value.__code__)
        return found

    @contextmanager
    def restored(self, earlier: Names) -> Iterator[None]:
        """Give some globals their earlier values for the duration of the block."""
        now = {name: self._namespace[name] for name in earlier if name in self._namespace}
        self._namespace.update(earlier)
        try:
            yield
        finally:
            for name in earlier:
                self._namespace.pop(name, None)
            self._namespace.update(now)


def patch_kit(allows: Sequence[str], handout: Path, versions: AnswerVersions) -> None:
    """Patch `mk` in this process. `handout` holds the exercises as students receive them."""

    def exercise(id: str, source: str | Path | None = None) -> Exercise:
        with suppress(ExerciseError):
            source = find(id, handout).folder
        watched = _WatchedExercise(find(id, source))
        watched.versions = versions
        return watched

    vars(mlckit).update(
        {name: deferring(mlckit.__getattr__(name)) for name in DEFERRED}, exercise=exercise
    )
    for name in READY_MADE:  # the sandbox also blocks reading their source files
        if f"mk.{name}" not in allows:
            vars(mlckit)[name] = sys.modules[f"mlckit.library.{name}"] = ForbiddenStub(f"mk.{name}")


class _DiscardingStream(io.TextIOBase):
    """An output stream that discards its text, and raises after `MAX_PRINTED` characters."""

    encoding = "utf-8"
    room = MAX_PRINTED

    def write(self, text: str) -> int:
        self.room -= len(text)
        if self.room < 0:
            raise PrintedTooMuch(f"over the limit of {MAX_PRINTED:,} printed characters")
        return len(text)


class _Compiler(CachingCompiler):  # type: ignore[misc]
    """IPython's compiler, with cell names that do not depend on the order of execution."""

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        """Name a cell by its text, so that an unchanged answer makes an identical program."""
        name = f"<cell {hashlib.sha1(raw_code.encode(errors='replace')).hexdigest()[:12]}>"
        # TVMScript asks `inspect` about the whole stack, which searches every module for a name.
        inspect.modulesbyfile.update(dict.fromkeys([name, "<ast>", "<frozen runpy>"], "__main__"))
        return name


def _print(*values: object, file: Any = None, _unpatched: Any = print, **options: Any) -> None:
    """Replace `print`, so that a deferred result is not computed only to be discarded."""
    if isinstance(file or sys.stdout, _DiscardingStream):
        values = tuple(value for value in values if type(value) is not Deferred)
    _unpatched(*values, file=file, **options)


def _snapshot(value: Any) -> Any:
    """Copy the schedules and containers in an argument, since later code may change them."""
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return value.copy() if type(value) is Schedule else value


class _WatchedExercise(Exercise):
    """An exercise that reports each check to the grader, and refuses to give its solution."""

    versions: AnswerVersions

    def check(self, answer: Answer, *arguments: Any, **options: Any) -> Any:
        self.versions.on_check(self.id, answer)
        as_it_stands = self.versions.globals_of(answer)
        check = super().check

        def grade() -> object:
            with self.versions.restored(as_it_stands):
                return check(answer, *arguments, **options)

        return Deferred(grade)

    def _solution_file(self) -> NoReturn:
        raise PermissionError("An answer may not use mk.exercise(...).solution or its source.")


def _is_function(value: object) -> bool:
    wrappers = (functools.partial, type(functools.cache(len)))
    return inspect.isroutine(value) or isinstance(value, wrappers)
