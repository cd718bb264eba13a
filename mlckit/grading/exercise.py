"""`mk.exercise`: an exercise as a student uses it in a notebook, with its check and its hints."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlckit.core.backend import resolve
from mlckit.core.display import Displayed, render
from mlckit.core.limits import TIMEOUT_SECONDS
from mlckit.core.worker import Worker
from mlckit.grading import Network
from mlckit.grading.answers import MadeProgram, Reply, ask_in_time, timed_out, torch_model
from mlckit.grading.cases import (
    Question,
    has_right_values,
    measure_speed,
    question_for,
    questions,
    report_on,
    timed_question,
)
from mlckit.grading.catalogue import Answer, ExerciseError, Source, find
from mlckit.grading.grade import Grade
from mlckit.grading.progress import save_best_score
from mlckit.grading.prose import prose_html
from mlckit.grading.rubric import GradingTargets, grade
from mlckit.ir import program as programs
from mlckit.ir.findings import KernelError
from mlckit.ir.program import Program

_hints_shown: Counter[Path] = Counter()  # kept here so that a fresh `mk.exercise(...)` carries on

_LAST_HINT = "That was the last hint."
_SOLUTION = " To read a solution, print this exercise's `.solution_source`."


@dataclass(frozen=True, repr=False)
class Hints(Displayed):
    """The hints that a student has asked for so far, out of `total`."""

    shown: tuple[str, ...]
    total: int
    has_solution: bool = True
    id: str = ""  # the exercise's id

    def as_text(self) -> str:
        lines = [f"Hint {n} of {self.total}: {hint}" for n, hint in enumerate(self.shown, 1)]
        if len(lines) == self.total:
            lines.append(_LAST_HINT + _SOLUTION if self.has_solution else _LAST_HINT)
        return "\n\n".join([f"For `{self.id}`:", *lines] if self.id else lines)

    def as_html(self) -> str:
        return render("prose.html", prose=prose_html(self.as_text()))


class Exercise(Displayed):
    """One exercise. Displaying it shows the question, and `check` grades an answer."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.id = source.id
        self.chapter = source.chapter
        self.title = source.spec.title
        self.points = source.spec.points
        self.statement = source.spec.statement.strip()

    def check(
        self, answer: Answer, target: Any = None, *, timeout: float = TIMEOUT_SECONDS
    ) -> Grade:
        """Grade an answer, and save the score if it is your best so far.

        Args:
            answer: The function that the exercise asks for. Pass it without calling it.
            target: Where to run the programs. A GPU exercise is scored on the simulator, and also
                runs on a real GPU if there is one.
            timeout: The time limit in seconds for each call of the answer and each program.

        Example:
            ex = mk.exercise("vector_add")
            ex.check(ex.solution)
        """
        result = grade_answer(self.source, answer, target, timeout)
        file = getattr(getattr(answer, "__code__", None), "co_filename", "")
        if result.status != "missing" and Path(file) != self.source.folder / "solution.py":
            save_best_score(self.source, result)
        if result.status == "missing" and self.source.spec.hints:
            hint = f"Stuck? Try putting .hint() in place of .check({self.id})."
            result = replace(result, message=f"{result.message} {hint}")
        if self.source.spec.timed is not None and has_right_values(result):
            question = timed_question(self.source)
            cpu = GradingTargets.of(self.source, target).scored_on
            reply = ask_in_time(answer, question.request, timeout)
            speed = measure_speed(question, reply, cpu, sandbox=None, timeout=timeout)
            result = replace(result, speed=speed)
        return result

    def hint(self) -> Hints:
        """Return the hints so far, with one more at each call.

        Example:
            mk.exercise("vector_add").hint()
        """
        hints = self.source.spec.hints
        _hints_shown[self.source.folder] += 1
        shown = tuple(hints[: _hints_shown[self.source.folder]])
        return Hints(shown, len(hints), self.source.has_solution, self.id)

    @cached_property
    def solution(self) -> Answer:
        """An answer that passes. `print(exercise.solution_source)` shows its code."""
        return self.source.answer(self._solution_file())

    @property
    def solution_source(self) -> str:
        """The source code of the solution."""
        return self.source.text(self._solution_file())

    def _solution_file(self) -> str:
        if not self.source.has_solution:
            raise ExerciseError(f"{self.id} was handed out without its solution.")
        return "solution.py"

    @property
    def program(self) -> Any:
        """The starting program that the answer must transform, for you to experiment with."""
        spec = self.source.spec
        if spec.start is None:
            raise AttributeError(f"{self.id} has no starting program: the answer makes its own.")
        start = spec.start(**spec.cases[0])
        if isinstance(start, Network):
            return torch_model(start.layers), tuple(start.input_shape)
        return start

    def as_html(self) -> str:
        return render("exercise.html", exercise=self, statement=prose_html(self.statement))

    def as_text(self) -> str:
        return f"{self.id}: {self.title} ({self.points} points)\n\n{self.statement}"


def exercise(id: str, source: str | Path | None = None) -> Exercise:
    """Return an exercise, which shows its question and can check your answer.

    Args:
        id: The exercise's name. `mlckit list` shows them all.
        source: A folder of an instructor's own exercises. The default is the course's.

    Example:
        ex = mk.exercise("vector_add")
        ex.check(ex.solution)
    """
    return Exercise(find(id, source))


def checked_program(source: Source, answer: Answer, arguments: Iterable[Any]) -> Program:
    """Return the CPU program that an answer builds for these arguments, after checking it.

    Raises KernelError if the program fails the check.
    """
    question = question_for(source, dict(zip(source.spec.cases[0], arguments, strict=True)))
    reply = ask_in_time(answer, question.request, TIMEOUT_SECONDS)
    with Worker(sandbox=None) as worker:
        report = report_on(question, reply, resolve("cpu"), worker, TIMEOUT_SECONDS)
    if not report.ok:
        where = f"Your {source.id} fails at {question.label}."
        raise KernelError([replace(f, cause=f"{where} {f.cause}") for f in report.findings])
    assert isinstance(reply, MadeProgram)
    return programs.load(reply.saved)["main"]


def grade_answer(
    source: Source, answer: Answer, target: Any = None, timeout: float = TIMEOUT_SECONDS
) -> Grade:
    """Grade an answer in every case. It is called here, and its programs run in a worker."""
    if source.is_written:
        raise ExerciseError(f"{source.id} is answered in prose, and marked by the instructor.")
    targets = GradingTargets.of(source, target)
    asked = questions(source, seed=0)
    replies = collect_replies(asked, answer, timeout)
    with Worker(sandbox=None) as worker:
        return grade(asked, replies, targets, worker, timeout)


def collect_replies(asked: Sequence[Question], answer: Answer, timeout: float) -> list[Reply]:
    """Call the answer for each question. After one timeout, the rest are not tried."""
    replies: list[Reply] = []
    for question in asked:
        if replies and replies[-1] == timed_out(question.source.id, timeout):
            replies.append(replies[-1])
        else:
            replies.append(ask_in_time(answer, question.request, timeout))
    return replies
