"""Grades files, and holds the results."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlckit.classroom import statements, student
from mlckit.classroom.submission import Unreadable, read_cells
from mlckit.grading.cases import questions
from mlckit.grading.catalogue import ExerciseError, Source, find, in_course_order
from mlckit.grading.rubric import Grade, Venue, grade, missing, tidy
from mlckit.report import Finding

FORMAT = 1


@dataclass(frozen=True)
class Result:
    student: str
    file: str
    grades: tuple[Grade, ...]
    problem: str | None = None

    @property
    def score(self) -> float:
        return tidy(sum(grade.score for grade in self.grades))

    @property
    def max_score(self) -> int:
        return sum(grade.max_score for grade in self.grades)


def choose(folder: Path | None, ids: Sequence[str], chapter: str | None) -> list[Source]:
    """A chapter goes by its name or its number: `02_tensorir`, `02` or `2`."""
    every = in_course_order(folder)
    if not ids and chapter is None:
        return every
    chosen = {find(exercise_id, folder).id for exercise_id in ids}
    if chapter is not None:
        number = chapter.lstrip("0")
        found = {
            s.id
            for s in every
            if chapter == s.chapter or number == s.chapter.split("_")[0].lstrip("0")
        }
        if not found:
            known = ", ".join(dict.fromkeys(source.chapter for source in every))
            raise ExerciseError(f"There is no chapter {chapter!r}. The chapters are: {known}.")
        chosen |= found
    return [source for source in every if source.id in chosen]


def grade_files(
    paths: Sequence[Path],
    sources: Sequence[Source],
    *,
    answered_chapters_only: bool,
    target: str,
    seed: int,
    timeout: float,
) -> list[Result]:
    graded: list[tuple[dict[str, Grade], str | None]] = []
    for path in paths:
        try:
            graded.append((_grade_file(path, sources, target, seed, timeout), None))
        except Unreadable as problem:
            graded.append(({}, str(problem)))
    if answered_chapters_only:
        chapters = {s.chapter for s in sources if any(s.id in grades for grades, _ in graded)}
        sources = [source for source in sources if source.chapter in chapters]

    def all_grades(grades: dict[str, Grade]) -> tuple[Grade, ...]:
        return tuple(
            grades[s.id] if s.id in grades else missing(s, f"No function is called {s.id}.")
            for s in sources
        )

    return [
        Result(path.stem, str(path), all_grades(grades), problem)
        for path, (grades, problem) in zip(paths, graded, strict=True)
    ]


def _grade_file(
    path: Path, sources: Sequence[Source], target: str, seed: int, timeout: float
) -> dict[str, Grade]:
    """A grade for each exercise that the file has an answer to."""
    code = statements.split(read_cells(path))
    words = {word for statement in code for word in re.findall(r"\w+", statement.code)}
    asked = {source.id: questions(source, seed) for source in sources if source.id in words}
    requests = [question.request for group in asked.values() for question in group]
    replies = iter(student.collect(code, requests, timeout))
    grades = {}
    for exercise_id, group in asked.items():
        answers = [next(replies) for _ in group]
        if "absent" not in answers[0]:
            grades[exercise_id] = grade(group, answers, Venue.of(group[0].source, target), timeout)
    return grades


def as_json(results: Sequence[Result], seed: int) -> dict[str, Any]:
    def listed(findings: Sequence[Finding]) -> list[dict[str, str]]:
        return [{"kind": f.kind, "severity": f.severity, "message": f.message} for f in findings]

    def exercise(grade: Grade) -> dict[str, Any]:
        names = ("id", "status", "score", "max_score", "ran_on", "message")
        row = {name: getattr(grade, name) for name in names} | {"findings": listed(grade.findings)}
        if device := grade.also_ran_on:
            row["also_ran_on"] = vars(device) | {"findings": listed(device.findings)}
        return row

    def submission(result: Result) -> dict[str, Any]:
        names = ("student", "file", "score", "max_score", "problem")
        exercises = list(map(exercise, result.grades))
        return {name: getattr(result, name) for name in names} | {"exercises": exercises}

    return {"format": FORMAT, "seed": seed, "submissions": list(map(submission, results))}
