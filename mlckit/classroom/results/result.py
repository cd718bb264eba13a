"""One student's result, and the class's results in the formats of results.json and grades.csv."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mlckit.classroom.intake.roster import Submission
from mlckit.classroom.results.sheets import write_table
from mlckit.classroom.runner.settings import TOTAL, Answer, Record, digest
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import UNSCORED, Grade, round_score, unscored
from mlckit.ir.findings import Finding
from mlckit.sandbox import PROTECTIONS

FORMAT = 1
_REWRITTEN = "This answer has changed since it was marked, and is waiting for new marks."
_NO_RECORD = "No result is stored for this. Pass the submission again."


@dataclass(frozen=True)
class Result:
    """One student's grades, with the overrides and the late penalty that adjust them."""

    student: str
    file: str
    grades: tuple[Grade, ...]  # the grader's own; `marks` has the overrides too
    problem: str | None = None
    system: str = ""
    id: str = ""
    late: bool = False
    notes: tuple[str, ...] = ()
    answered: frozenset[str] = frozenset()
    protections: frozenset[str] = frozenset(PROTECTIONS)  # those active for all of its code
    discrepancies: tuple[str, ...] = ()  # for scores that differ from the notebook's saved output
    late_penalty: float = 0  # per cent of the score
    overrides: dict[str, float] = field(default_factory=dict)
    comments: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the instructor's notes
    rewritten: frozenset[str] = frozenset()  # written answers that have changed since their marks
    uploader: tuple[str, str] = ("", "")  # the name and id of its submission, such as a group's
    versions: dict[str, str] = field(default_factory=dict)  # of each answer that was graded

    @classmethod
    def of(cls, who: Submission, record: Record, sources: Sequence[Source]) -> "Result":
        """Build a submission's result from its record, before any overrides."""
        answers = [
            record.exercises.get(source.id) or Answer(unscored(source, "not graded", _NO_RECORD))
            for source in sources
        ]
        ran = (answer.protections for answer in answers if answer.protections)
        return cls(
            who.student,
            who.where,
            tuple(answer.grade for answer in answers),
            record.problem,
            who.system,
            who.id,
            who.late,
            (*who.notes, *record.notes, *(answer.remark for answer in answers if answer.remark)),
            frozenset(answer.grade.id for answer in answers if answer.file),
            frozenset(PROTECTIONS).intersection(*ran),
            tuple(text for answer in answers for text in _discrepancy(answer)),
            uploader=(who.student, who.id),
            versions=versions_of(answers),
        )

    @property
    def all_notes(self) -> list[str]:
        """The grader's notes, and then the instructor's."""
        return [*self.notes, *(note for notes in self.comments.values() for note in notes)]

    @property
    def name(self) -> str:
        """The student's name, without the id that was added to make it unique."""
        return self.student.removesuffix(f" ({self.id})")

    @property
    def label(self) -> str:
        """The student's name, with their id if they have one."""
        return f"{self.name} ({self.id})" if self.id else self.student

    @property
    def marks(self) -> list[Grade]:
        """The final grades, with the instructor's overrides applied."""
        marks = []
        for grade in self.grades:
            if grade.id in self.overrides:
                grade = _overridden(grade, self.overrides[grade.id])
            elif grade.id in self.rewritten:
                grade = replace(grade, status="unmarked", message=_REWRITTEN)
            marks.append(grade)
        return marks

    @property
    def pending(self) -> list[Grade]:
        """The grades that still have no score. It is empty if the total is overridden."""
        return [] if TOTAL in self.overrides else [g for g in self.marks if g.status in UNSCORED]

    @property
    def earned(self) -> float | None:
        """The score before any penalty or override."""
        return _total_score(self.grades)

    @property
    def penalty(self) -> float:
        """The points that are deducted for lateness."""
        if not self.late or TOTAL in self.overrides:
            return 0
        return round_score((_total_score(self.marks) or 0) * self.late_penalty / 100)

    @property
    def score(self) -> float | None:
        """The final score, or None if there is none yet. Unmarked answers count as 0."""
        if TOTAL in self.overrides:
            return round_score(self.overrides[TOTAL])
        return (
            None
            if (total := _total_score(self.marks)) is None
            else round_score(total - self.penalty)
        )

    @property
    def grader_failed(self) -> bool:
        """Whether the result lacks a score because the grader failed."""
        return any(grade.status == "not graded" for grade in self.pending)

    @property
    def total(self) -> str:
        """The final score as text, or the status that explains why there is none."""
        if self.score is not None:
            return str(self.score)
        return "not graded" if self.grader_failed else "unmarked"

    @property
    def max_score(self) -> int:
        return sum(grade.max_score for grade in self.grades)


def shown_score(grade: Grade) -> float | str:
    """Return a grade's score, or its status if it has no score."""
    return grade.status if grade.status in UNSCORED else grade.score


def protections_of(results: Sequence[Result]) -> dict[str, bool]:
    """Return whether each protection was active for all the code that ran, or {} if none ran."""
    ran = [result for result in results if result.answered]
    return {name: all(name in r.protections for r in ran) for name in PROTECTIONS if ran}


def as_json(results: Sequence[Result], seed: int, complete: bool = True) -> dict[str, Any]:
    """Return the contents of results.json."""

    def listed(findings: Sequence[Finding]) -> list[dict[str, str]]:
        return [{"kind": f.kind, "severity": f.severity, "message": f.message} for f in findings]

    def exercise(result: Result, grade: Grade, own: Grade) -> dict[str, Any]:
        names = ("id", "status", "score", "max_score", "ran_on", "message")
        row = {name: getattr(grade, name) for name in names} | {"findings": listed(grade.findings)}
        row["score"] = _total_score([grade])
        if grade.id in result.overrides:
            row |= {"earned": _total_score([own]), "overridden": True}
        if grade.hidden_findings:
            row["hidden_findings"] = listed(grade.hidden_findings)
        if grade.speed:
            row["speed"] = vars(grade.speed)
        if device := grade.also_ran_on:
            row["also_ran_on"] = vars(device) | {"findings": listed(device.findings)}
        return row

    def submission(result: Result) -> dict[str, Any]:
        names = (
            "student",
            "file",
            "score",
            "max_score",
            "problem",
            "id",
            "late",
            "earned",
            "penalty",
        )
        row = {name: getattr(result, name) for name in names}
        if TOTAL in result.overrides:
            row["overridden"] = True
        exercises = list(map(partial(exercise, result), result.marks, result.grades))
        return row | {"notes": [*result.all_notes, *result.discrepancies], "exercises": exercises}

    return {
        "format": FORMAT,
        "seed": seed,
        "complete": complete,
        "protections": protections_of(results),
        "submissions": list(map(submission, results)),
    }


def as_csv(results: Sequence[Result]) -> bytes:
    """Return the contents of grades.csv, with a row for each student."""
    exercises = [grade.id for grade in results[0].grades] if results else []
    columns = ["student", "id", "score", "max_score", *exercises]
    columns += ["late", "penalty", "problem", "file"]

    def row(r: Result) -> list[object]:
        marks = ("" if grade.status == "not graded" else shown_score(grade) for grade in r.marks)
        lateness = "yes" if r.late else "", r.penalty
        return [r.student, r.id, r.score, r.max_score, *marks, *lateness, r.problem or "", r.file]

    return write_table([columns, *map(row, results)])


def versions_of(answers: Iterable[Answer]) -> dict[str, str]:
    """Return the version of each graded answer, and of the whole submission under `TOTAL`.

    An answer's version has two parts: a digest of the student's files, and a digest of the written
    answer alone. The answer counts as unchanged while either part is the same.
    """
    versions: dict[str, str] = {}
    for answer in answers:
        if files := answer.stamp.partition("-")[0]:
            text = digest({}, answer.prose.split(), answer.pictures) if answer.prose else files
            versions |= {answer.grade.id: f"{files}-{text}", TOTAL: files}
    return versions


def _total_score(grades: Sequence[Grade]) -> float | None:
    """Add up the scores. Return None if the grader failed on any, or if all are unmarked."""
    statuses = {grade.status for grade in grades}
    if "not graded" in statuses or statuses == {"unmarked"}:
        return None
    return round_score(sum(grade.score for grade in grades))


def _overridden(grade: Grade, score: float) -> Grade:
    """Return a grade with the instructor's score, and the status that matches that score."""
    message = "" if grade.status in UNSCORED else grade.message
    full = score >= grade.max_score
    status: Any = "passed" if full else "partial" if score else "failed"
    return replace(grade, score=round_score(score), status=status, message=message)


def _discrepancy(answer: Answer) -> Iterator[str]:
    """Yield an explanation if a score differs from the one in the notebook's saved output."""
    grade = answer.grade
    saved = answer.saved_score
    if saved is None or saved == grade.score:
        return
    why = "Saved output earns nothing: the notebook was run again."
    if grade.score < saved and grade.hidden_findings:
        why = "It has a bug in a hidden case, which its own check does not try."
    elif grade.score < saved and (grade.findings or grade.message):
        why += f" That gave: {grade.findings[0].cause if grade.findings else grade.message}"
    saved = round_score(saved)
    yield f"{grade.id} scored {grade.score}, but the check saved with it shows {saved}. {why}"
