"""Grades one student's files. The same code runs on a laptop and on a cluster's workers.

A student's errors become findings in the record. An exception means that the grader or its machine
failed, and never costs the student marks.
"""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import PurePosixPath

from mlckit.classroom.intake.archives import MB, Unreadable
from mlckit.classroom.intake.cells import (
    Cell,
    imported_modules,
    is_code,
    read_cells,
    saved_score,
    written_answer,
)
from mlckit.classroom.intake.downloads import is_text_entry, original_name
from mlckit.classroom.intake.roster import Files, Submission
from mlckit.classroom.runner.collector import FailureLog
from mlckit.classroom.runner.notebook import FileGrader
from mlckit.classroom.runner.settings import Answer, Record, Settings
from mlckit.classroom.runner.student import HANDOUT
from mlckit.files import how_to_install, is_installed
from mlckit.grading import catalogue
from mlckit.grading.cases import Question, has_right_values, questions, timed_question
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import unscored
from mlckit.sandbox import MAX_SCRATCH_MB, protections

_ONLY_TEXT_ENTRY = "Only a link or a text entry was handed in, and the grader cannot run that."
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded")

_course = cache(catalogue.sources)


def mark(
    files: Files, sources: Sequence[Source], settings: Settings, failures: FailureLog | None = None
) -> Record:
    """Grade a submission's files. Where several files answer an exercise, the best counts."""
    if files.contents and all(map(is_text_entry, files.contents)):
        waiting = {s.id: Answer(unscored(s, "unmarked", _ONLY_TEXT_ENTRY)) for s in sources}
        return Record(waiting, _ONLY_TEXT_ENTRY)
    cells = {}
    problems = dict(files.problems)
    for name, data in files.contents.items():
        try:
            cells[name] = read_cells(name, data)
        except Unreadable as problem:
            problems[name] = str(problem)
    best = {source.id: _missing_answer(source) for source in sources}
    # A data file is no notebook, but that is worth reporting only if there is nothing else.
    reportable = [name for name in problems if is_code(name) or name in files.problems]
    if not cells:
        messages = [f"{name}: {problems[name]}" for name in reportable or problems]
        alone = next(iter(problems.values()), "There is no notebook (.ipynb) or Python file (.py).")
        return Record(best, problem=" ".join(messages[:5]) if len(problems) > 1 else alone)

    failures = failures or FailureLog()
    attempted: set[tuple[str, str]] = set()  # an exercise, and a file under its original name
    for name in _newest_first(cells, files.ages):
        # A newer upload of the same file replaces this one. Among different files, the best counts.
        wanted = [s for s in sources if (s.id, original_name(name)) not in attempted]
        wanted = [source for source in wanted if not best[source.id].grade.ok]
        for answer in _answers_in(name, cells, files.contents, wanted, settings, failures):
            exercise = answer.grade.id
            best[exercise] = max(best[exercise], answer, key=lambda each: each.rank)
            if answer.grade.status != "missing":
                attempted.add((exercise, original_name(name)))
    _raise_machine_errors(best.values(), failures)
    messages = [f"{name}: {problems[name]}" for name in reportable]
    return Record(best, notes=(*messages[:5], *_duplicate_answer_notes(cells, sources)))


def untimed_exercises(record: Record, sources: Sequence[Source]) -> list[Source]:
    """Return the timed exercises that this record has right but has no speed for yet."""
    timed = ((s, record.exercises[s.id].grade) for s in sources if s.spec.timed is not None)
    return [s for s, g in timed if has_right_values(g) and not (g.speed and g.speed.ratio)]


def with_speeds(
    work: Submission, record: Record, sources: Sequence[Source], settings: Settings
) -> Record:
    """Grade the files again with timing on, and add only the speeds to the record."""
    again = mark(work.read(), untimed_exercises(record, sources), replace(settings, timed=True))
    answers = dict(record.exercises)
    for name, timed in again.exercises.items():
        grade = replace(answers[name].grade, speed=timed.grade.speed)
        answers[name] = replace(answers[name], grade=grade)
    return replace(record, exercises=answers)


def _missing_answer(source: Source) -> Answer:
    absent = "No answer is written." if source.is_written else f"No function is called {source.id}."
    return Answer(unscored(source, "missing", absent))


def _newest_first(cells: dict[str, list[Cell]], ages: dict[str, int]) -> list[str]:
    """Return the file names from the newest to the oldest, with imported modules last."""
    imported = imported_modules("\n".join(cell.code for file in cells.values() for cell in file))

    def age(name: str) -> int:
        is_helper = imported & set(PurePosixPath(name).with_suffix("").parts)
        return -1 if is_helper else ages.get(name, 0)

    return sorted(cells, key=age, reverse=True)


def _duplicate_answer_notes(cells: dict[str, list[Cell]], sources: Sequence[Source]) -> list[str]:
    """Return a warning if several files answer one exercise, as several students' might."""
    for source in sources:
        names = [n for n, file in cells.items() if any(f"def {source.id}(" in c.code for c in file)]
        if len(set(map(original_name, names))) > 1:
            shown = ", ".join([*names[:4], "…"] if len(names) > 4 else names)
            found = f"{len(names)} files answer {source.id} ({shown})."
            return [f"{found} They were graded as one student's, and the best counts."]
    return []


@lru_cache(maxsize=256)
def _questions(source: Source, seed: int, timed: bool) -> list[Question]:
    """Return an exercise's questions, which are cached because every student gets the same."""
    source.require_extras()
    return questions(source, seed) + ([timed_question(source)] if timed else [])


def _answers_in(
    name: str,
    cells: dict[str, list[Cell]],
    contents: dict[str, bytes],
    sources: Sequence[Source],
    settings: Settings,
    failures: FailureLog,
) -> Iterator[Answer]:
    """Yield the answers that the file `name` has to these exercises, in code or in prose."""
    own = cells[name]
    words = _words(own)
    all_words = words.union(*map(_words, cells.values()))
    if any(re.search(r"import \*|%run|^run ", cell.code, re.MULTILINE) for cell in own):
        words = all_words
    named = [source for source in sources if source.id in words and not source.is_written]
    found: list[Answer] = []
    if asked := [_questions(source, settings.seed, settings.timed) for source in named]:
        files = contents | _handout_files([*_course().values(), *sources], all_words)
        found = FileGrader(name, settings).answers(own, files, asked, failures)
    for answer in found:
        saved = saved_score(own, answer.grade.id)
        yield replace(answer, protections=protections(), saved_score=saved)
    for source in sources:
        if source.is_written and (written := written_answer(own, source)).text:
            waiting = unscored(source, "unmarked", "This answer is waiting for its marks.")
            yield Answer(waiting, name, prose=written.text, pictures=written.pictures)
        if any(answer.grade.id == source.id for answer in found):
            continue
        for cell in own:
            if re.search(rf"^\s*def {source.id}\(", cell.prose, re.MULTILINE):
                message = f"{source.id} is in {cell.name}, which is not a code cell and never runs."
                yield Answer(unscored(source, "missing", message), name)


def _words(cells: Sequence[Cell]) -> set[str]:
    return {word for cell in cells for word in re.findall(r"\w+", cell.code)}


def _handout_files(sources: Sequence[Source], words: Collection[str]) -> dict[str, bytes]:
    """Return the files that `mk.exercise` needs, for the exercises that the code mentions."""
    return {
        f"{HANDOUT}/{source.chapter}/{source.id}/{name}": data
        for source in {source.id: source for source in sources if source.id in words}.values()
        for name, data in source.public_files().items()
    }


def _raise_machine_errors(answers: Collection[Answer], failures: FailureLog) -> None:
    """Raise if a student's errors come from a full disk or a missing extra on this machine.

    The error messages could be forged, so each cause is confirmed here first.
    """
    lost = [answer.grade for answer in answers if answer.file and not answer.grade.ok]
    errors = "\n".join([*failures.errors.values(), *(f.message for g in lost for f in g.findings)])
    if (
        _NO_ROOM.search(errors)
        and shutil.disk_usage(tempfile.gettempdir()).free < MAX_SCRATCH_MB * MB
    ):
        raise OSError(f"The disk of {tempfile.gettempdir()} is full.")
    for extra in re.findall(r"mlckit\[(torch|tune)\]", errors):
        if lost and not is_installed(extra):
            raise ImportError(how_to_install(extra))
