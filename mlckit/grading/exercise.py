"""`mk.exercise`: one exercise, as a student uses it in a notebook."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlckit.backends import resolve
from mlckit.backends.limits import TIMEOUT_SECONDS
from mlckit.display import Displayed
from mlckit.grading import progress
from mlckit.grading.answers import MadeProgram, Reply, ask_in_time, timed_out, torch_model
from mlckit.grading.cases import Question, question_for, questions, report_on, timed_question
from mlckit.grading.catalogue import Answer, ExerciseError, Source, find
from mlckit.grading.grade import Grade
from mlckit.grading.rubric import GradingTargets, grade
from mlckit.grading.spec import Network
from mlckit.grading.speed import measure_speed, worth_timing
from mlckit.ir import program as programs
from mlckit.ir.program import Program
from mlckit.records.findings import KernelError
from mlckit.worker.client import Worker

_hints_shown: Counter[Path] = Counter()  # kept here so that a fresh `mk.exercise(...)` carries on


@dataclass(frozen=True, repr=False)
class Hints(Displayed):
    shown: tuple[str, ...]
    total: int
    has_solution: bool = True
    id: str = ""  # the exercise's


class Exercise(Displayed):
    def __init__(self, source: Source) -> None:
        self.source = source
        self.id, self.chapter = source.id, source.chapter
        self.title, self.points = source.spec.title, source.spec.points
        self.statement = source.spec.statement.strip()

    def check(
        self, answer: Answer, target: Any = None, *, timeout: float = TIMEOUT_SECONDS
    ) -> Grade:
        """Grade an answer, and keep the result if it is your best so far."""
        result = grade_answer(self.source, answer, target, timeout)
        file = getattr(getattr(answer, "__code__", None), "co_filename", "")
        if result.status != "missing" and Path(file) != self.source.folder / "solution.py":
            progress.record(self.source, result)
        if result.status == "missing" and self.source.spec.hints:
            hint = f"Stuck? Try putting .hint() in place of .check({self.id})."
            result = replace(result, message=f"{result.message} {hint}")
        if self.source.spec.timed is not None and worth_timing(result):
            question = timed_question(self.source)
            cpu = GradingTargets.of(self.source, target).scored_on
            reply = ask_in_time(answer, question.request, timeout)
            speed = measure_speed(question, reply, cpu, sandbox=None, timeout=timeout)
            result = replace(result, speed=speed)
        return result

    def hint(self) -> Hints:
        """One more hint at each call."""
        hints = self.source.spec.hints
        _hints_shown[self.source.folder] += 1
        shown = tuple(hints[: _hints_shown[self.source.folder]])
        return Hints(shown, len(hints), (self.source.folder / "solution.py").exists(), self.id)

    @cached_property
    def solution(self) -> Answer:
        """An answer that passes. `print(exercise.solution_source)` shows its code."""
        return self.source.answer(self._solution_file())

    @property
    def solution_source(self) -> str:
        return self.source.text(self._solution_file())

    def _solution_file(self) -> str:
        if not (self.source.folder / "solution.py").exists():
            raise ExerciseError(f"{self.id} was handed out without its solution.")
        return "solution.py"

    @property
    def program(self) -> Any:
        """The program that the answer is given to transform, for you to experiment on."""
        spec = self.source.spec
        if spec.start is None:
            raise AttributeError(f"{self.id} has no starting program: the answer makes its own.")
        start = spec.start(**spec.cases[0])
        if isinstance(start, Network):
            return torch_model(start.layers), tuple(start.input_shape)
        return start


def exercise(id: str, source: str | Path | None = None) -> Exercise:
    """An exercise of the course, or of an instructor's own folder `source`."""
    return Exercise(find(id, source))


def checked_program(source: Source, answer: Answer, arguments: Iterable[Any]) -> Program:
    """What a CPU answer makes for these arguments. Raises KernelError if it fails a check."""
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
    """Grade a function. It runs in this process, and the programs that it makes in a worker."""
    if source.is_written:
        raise ExerciseError(f"{source.id} is answered in prose, and marked by the instructor.")
    targets = GradingTargets.of(source, target)
    asked = questions(source, seed=0)
    replies = replies_to(asked, answer, timeout)
    with Worker(sandbox=None) as worker:
        return grade(asked, replies, targets, worker, timeout)


def replies_to(asked: Sequence[Question], answer: Answer, timeout: float) -> list[Reply]:
    """Call the answer in each case. Once it has timed out, it is not waited for again."""
    replies: list[Reply] = []
    for question in asked:
        if replies and replies[-1] == timed_out(question.source.id, timeout):
            replies.append(replies[-1])
        else:
            replies.append(ask_in_time(answer, question.request, timeout))
    return replies
