"""Marks one student's files. The same function runs on a laptop and on a cluster's workers."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, lru_cache
from pathlib import PurePosixPath
from typing import Any

from mlckit.checks.structure import structure_of
from mlckit.classroom.intake import needs, statements
from mlckit.classroom.intake.archives import Unreadable
from mlckit.classroom.intake.cells import Cell, imported_modules, is_code, read_cells
from mlckit.classroom.marking import outdated
from mlckit.classroom.marking.interview import Interview
from mlckit.classroom.marking.settings import Settings
from mlckit.grading.answers import Reply
from mlckit.grading.cases import Question, questions, timed_question
from mlckit.grading.catalogue import Source
from mlckit.grading.rubric import Grade, Venue, grade, missing
from mlckit.grading.speed import with_speed, worth_timing
from mlckit.runtime import worker
from mlckit.runtime.sandbox import inside
from mlckit.runtime.sandbox.rules import Rules

_MAX_PICTURE = 200_000  # characters of its data

Exchange = tuple[list[Question], list[Reply]]  # the cases of one exercise
Record = dict[str, Any]  # JSON: `problem`, `notes`, and an `Answer` for each of the `exercises`


@dataclass(frozen=True)
class Files:
    contents: dict[str, bytes]
    problems: dict[str, str] = field(default_factory=dict)  # of the files that could not be read
    ages: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    grade: Grade
    file: str = ""  # empty where the student has no such function
    structure: dict[str, Any] | None = None  # of its program, in the case called `shown`
    shown: str = ""
    protections: Sequence[str] = ()


@cache
def protections() -> tuple[str, ...]:
    """Those that take effect on this machine."""
    with worker.confined(Rules()):
        return tuple(worker.stream(inside.protections, 30))


def mark(files: Files, sources: Sequence[Source], settings: Settings) -> Record:
    cells, problems = {}, dict(files.problems)
    for name, data in files.contents.items():
        try:
            cells[name] = read_cells(name, data)
        except Unreadable as problem:
            problems[name] = str(problem)
    helpers = {n: data for n, data in files.contents.items() if not n.endswith(".ipynb")}
    imported = imported_modules("\n".join(cell.code for file in cells.values() for cell in file))

    def age(name: str) -> int:
        is_helper = name.endswith(".py") and imported & set(PurePosixPath(name[:-3]).parts)
        return -1 if is_helper else files.ages.get(name, 0)

    # The newest file with an attempt counts. Where age does not tell, the best one does.
    best = {s.id: Answer(missing(s, f"No function is called {s.id}.")) for s in sources}

    def is_open(source: Source, name: str) -> bool:
        held = best[source.id]
        return held.grade.status == "missing" or (age(held.file) == age(name) and not held.grade.ok)

    with worker.confined(settings.rules):
        for name in sorted(cells, key=age, reverse=True):
            wanted = [source for source in sources if is_open(source, name)]
            for answer in _answers_in(name, cells[name], helpers, wanted, settings):
                if _merit(answer) > _merit(best[answer.grade.id]):
                    best[answer.grade.id] = answer

    serious = {n: why for n, why in problems.items() if is_code(n) or n in files.problems}
    told = [f"{name}: {why}" for name, why in (serious if serious or cells else problems).items()]
    alone = next(iter(problems.values()), "There is no notebook (.ipynb) or Python file (.py).")
    return {
        "problem": None if cells else " ".join(told[:5]) if len(problems) > 1 else alone,
        "notes": [*told[:5], *_rivals(cells, sources, age)] if cells else [],
        "exercises": {name: asdict(answer) for name, answer in best.items()},
    }


def _rivals(
    cells: dict[str, list[Cell]], sources: Sequence[Source], age: Callable[[str], int]
) -> list[str]:
    """A folder that was taken for one student may really be a section of the class."""
    for source in sources:
        names = [n for n, file in cells.items() if any(f"def {source.id}(" in c.code for c in file)]
        if len(names) > len(set(map(age, names))):
            listed = ", ".join(names[:4]) + ", …" * (len(names) > 4)
            return [
                f"{len(names)} files answer {source.id} ({listed}). They were graded as one "
                "student's."
            ]
    return []


def _merit(answer: Answer) -> tuple[bool, bool, float]:
    return bool(answer.file), answer.grade.status != "missing", answer.grade.score


@lru_cache(maxsize=256)
def _questions(source: Source, seed: int, timed: bool) -> list[Question]:
    return questions(source, seed) + ([timed_question(source)] if timed else [])


def _answers_in(
    name: str,
    cells: list[Cell],
    helpers: dict[str, bytes],
    sources: Sequence[Source],
    settings: Settings,
) -> Iterator[Answer]:
    code = statements.split(cells)
    text = "\n".join(statement.code for statement in code)
    if "import *" in text:
        text += "".join(d.decode("latin-1") for n, d in helpers.items() if n.endswith(".py"))
    words = set(re.findall(r"\w+", text))
    interview = Interview(name, code, helpers, settings)
    asked = [
        _questions(source, settings.seed, settings.timed)
        for source in sources
        if source.id in words
    ]
    answers = _best_readings(interview, asked)
    # As written comes first, since a rename can expose a miscompile. For the same reason, the last
    # try leaves out the renames that TVM does not insist on.
    tried = [(code, helpers)]
    for silent_too in (True, False):
        passed = {exercise for exercise, answer in answers.items() if answer.grade.ok}
        again = [group for group in asked if group[0].source.id not in passed]
        newer = outdated.upgraded(code, helpers, silent_too) if again else tried[0]
        if newer not in tried:
            tried.append(newer)
            for exercise, answer in _best_readings(
                Interview(name, *newer, settings), again
            ).items():
                held = answers.get(exercise, answer)
                answers[exercise] = max(
                    (answer, held) if silent_too else (held, answer), key=_merit
                )
    for answer in answers.values():
        yield replace(answer, grade=outdated.with_warning(answer.grade, code, helpers))
    for source in sources:
        for cell in cells if source.id not in answers else ():
            if re.search(rf"^\s*def {source.id}\(", cell.prose, re.MULTILINE):
                message = f"{source.id} is in {cell.name}, which is not a code cell and never runs."
                yield Answer(missing(source, message), name)


def _best_readings(interview: Interview, asked: list[list[Question]]) -> dict[str, Answer]:
    """A name that is reused further down may be a correction, or may belong to other work."""
    answers = _judged(interview, _replies(interview, asked))
    for group in asked:
        exercise = group[0].source.id
        if exercise not in answers or answers[exercise].grade.ok:
            continue
        for reuses in needs.reuses(interview.statements, exercise):
            if not (held := answers[exercise]).grade.ok:
                earlier = _judged(interview, _replies(interview, [group], without=reuses))
                answers[exercise] = max(held, earlier.get(exercise, held), key=_merit)
    return answers


@worker.one_process()
def _judged(interview: Interview, exchanges: list[Exchange]) -> dict[str, Answer]:
    answers, name, settings = {}, interview.name, interview.settings
    for group, replies in exchanges:
        if "absent" not in replies[0]:
            venue = Venue.of(group[0].source, settings.target)
            scored = len(group) - settings.timed
            result = grade(group[:scored], replies[:scored], venue, settings.timeout)
            if settings.timed and worth_timing(result):
                result = with_speed(
                    result, group[-1], replies[-1], venue.scored_on, settings.timeout
                )
            picture = _picture(group, replies, result, settings)
            answers[result.id] = Answer(result, name, *picture, protections())
    return answers


def _replies(
    interview: Interview, asked: list[list[Question]], without: set[int] | None = None
) -> list[Exchange]:
    """Hidden cases get a process of their own, so that no shown message can tell of them."""
    sittings: dict[tuple[bool, tuple[str, ...]], list[Question]] = {}
    for question in (question for group in asked for question in group):
        allows = tuple(sorted(n for n in question.source.spec.allows if n.startswith("mk.")))
        sittings.setdefault((question.hidden, allows), []).append(question)
    replies: dict[int, Reply] = {}
    for (hidden, allows), sitting in sorted(sittings.items()):
        if hidden:  # its statements' errors could quote a hidden case too
            interview = interview.aside()
        got = interview.replies([question.request for question in sitting], allows, without or ())
        replies |= dict(zip(map(id, sitting), got, strict=True))
    return [(group, [replies[id(question)] for question in group]) for group in asked]


def _picture(
    group: list[Question], replies: list[Reply], result: Grade, settings: Settings
) -> tuple[dict[str, Any] | None, str]:
    """The program in the first case that went wrong, or else in the first case."""
    cases = zip(group, replies, result.parts, strict=False)
    drawable = [(q, reply, part) for q, reply, part in cases if not q.hidden and "module" in reply]
    if not drawable:
        return None, ""
    question, reply, _ = min(drawable, key=lambda case: bool(case[2].met))
    structure = structure_of(str(reply["module"]), settings.timeout)
    return (structure if len(str(structure)) < _MAX_PICTURE else None), question.label
