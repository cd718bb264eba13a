"""Grades the answers in one file.

The file first runs as Jupyter would run it. If an answer does not pass, more lenient run modes are
tried: one statement at a time, and then with older TVM spellings upgraded. The best grade counts,
and a remark tells the instructor which allowances it needed.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

from mlckit.classroom.intake.cells import Cell, imported_modules
from mlckit.classroom.runner.collector import (
    FailureLog,
    ReplyCollector,
    RunMode,
    Statement,
    in_cells,
    in_statements,
)
from mlckit.classroom.runner.settings import Answer, Settings
from mlckit.classroom.runner.shell import AT_THE_END, CHECKED, CHECKED_BY_ANOTHER_NAME, VERSIONS
from mlckit.classroom.runner.student import ABSENT, undefined_name
from mlckit.core.worker import Worker
from mlckit.explanations.upgrade.walker import upgrade
from mlckit.grading.answers import MadeProgram, Reply
from mlckit.grading.cases import Question, has_right_values, measure_speed
from mlckit.grading.grade import STORED, Grade
from mlckit.grading.rubric import GradingTargets, grade, structure_of
from mlckit.ir.findings import Finding, sort_findings
from mlckit.models.graph import Model
from mlckit.text import Decoded, decode_python, listed, some_of

_MAX_STRUCTURE_SIZE = 200_000  # characters, when serialised

Cases = list[Question]  # of one exercise

Files = dict[str, bytes]
_MAX_LISTED = 5


class FileGrader:
    """Grades one file of a submission, and keeps the best result for each exercise."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name = name
        self._settings = settings
        self._graded: dict[bytes, Answer] = {}  # by their replies, which most versions share

    def answers(
        self, cells: Sequence[Cell], files: Files, asked: Sequence[Cases], failures: FailureLog
    ) -> list[Answer]:
        """Return the best graded answer to each exercise in `asked` that the file defines."""
        statements = in_statements(cells)
        strictest = RunMode(self._name, in_cells(cells), files, self._settings, failures)
        answers: dict[str, Answer] = {}
        upgraded = set()
        for mode, wins_a_tie in _run_modes(strictest, statements):
            for answer in self._grade_versions(mode, asked):
                name = answer.grade.id
                best = answers.get(name)
                if not best or answer.rank > best.rank:
                    if mode.is_upgraded:
                        upgraded.add(name)
                    answers[name] = answer
                elif wins_a_tie and answer.rank == best.rank:  # only the findings improve
                    answers[name] = replace(answer, remark=best.remark)
            passed = {name for name, answer in answers.items() if answer.grade.ok}
            asked = [cases for cases in asked if cases[0].source.id not in passed]
            if not asked:
                break
        found = _old_spellings(statements, files) if answers else {}
        return [
            replace(answer, grade=_with_spelling_warning(answer.grade, found, name in upgraded))
            for name, answer in answers.items()
        ]

    def _grade_versions(self, mode: RunMode, asked: Sequence[Cases]) -> Iterator[Answer]:
        """Yield the best version of each answer. The version at the end of the file wins a tie."""
        collected = _replies_by_version(mode, asked)
        with Worker(sandbox=self._settings.rules) as worker:
            for cases, versions in zip(asked, collected, strict=True):
                answers = []
                for version, replies in versions.items():
                    answer = self._grade_replies(cases, replies, worker)
                    answers.append(replace(answer, remark=_run_remark(answer.grade, mode, version)))
                    if answer.grade.ok:
                        break
                if answers:
                    yield max(answers, key=lambda answer: answer.rank)

    def _grade_replies(self, cases: Cases, replies: list[Reply], worker: Worker) -> Answer:
        """Grade one exercise's replies, reusing the grade of any identical replies."""
        settings = self._settings
        source = cases[0].source
        if (key := pickle.dumps((source.id, replies))) not in self._graded:
            targets = GradingTargets.of(source, settings.target)
            scored = len(cases) - 1 if settings.timed else len(cases)  # the timed case is last
            result = grade(cases[:scored], replies[:scored], targets, worker, settings.timeout)
            picture = _program_structure(cases, replies, result, worker, settings.timeout)
            if settings.timed and has_right_values(result):
                worker.restart()  # this frees the fork server for the timing
                speed = measure_speed(
                    cases[-1], replies[-1], targets.scored_on, settings.rules, settings.timeout
                )
                result = replace(result, speed=speed)
            self._graded[key] = Answer(result, self._name, *picture)
        return self._graded[key]


def _run_modes(mode: RunMode, statements: list[Statement]) -> Iterator[tuple[RunMode, bool]]:
    """Yield each run mode that could help, from the strictest, `mode`, on.

    Each comes with a flag that says whether its findings should be preferred when the scores tie.
    """
    yield mode, True
    # When statements run separately, an error does not skip the rest of its cell.
    separate = replace(mode, code=statements, rerun_early=True)
    alone = set(statements)
    errors = ((piece, mode.failures.errors.get(piece)) for piece in mode.code)
    if any(error and (piece not in alone or undefined_name(error)) for piece, error in errors):
        yield separate, True
    # The code runs as written first, since a rename can expose a miscompile. Likewise, the last
    # mode leaves out the renames that TVM does not require.
    tried = [(statements, mode.files)]
    for silent_too in (True, False):
        code, files = _upgraded(statements, mode.files, silent_too)
        if (code, files) not in tried:
            tried.append((code, files))
            yield replace(separate, code=code, files=files, is_upgraded=True), silent_too


def _run_remark(result: Grade, mode: RunMode, version: int) -> str:
    """Return a sentence on the allowances that earned a score, or "" if it needed none."""
    failures = mode.failures
    ways = []
    if mode.rerun_early and any(map(failures.errors.get, mode.code)):
        ways.append("one statement at a time, carrying on after errors")
    if mode.ran_later:
        ways.append(f"with {_places(mode.ran_later)} run again after the code that it needs")
    stopped = [piece for piece in mode.code if piece in failures.seconds]
    if stopped:
        ways.append(f"with {_places(stopped)} stopped or left out, after a hang or a crash")
    if mode.is_upgraded:
        ways.append("with its older TVM spellings upgraded")
    if version in (CHECKED, CHECKED_BY_ANOTHER_NAME):
        ways.append("taking the answer as it stood at its last check")
    elif version != AT_THE_END:
        ways.append("taking the answer as it stood before a name that it uses was reused")
    if not ways or not result.score:
        return ""
    return f"{result.id} earned its marks when {mode.name} was run {listed(ways)}."


def _places(pieces: Iterable[Statement]) -> str:
    return some_of(list(dict.fromkeys(piece.place.replace(", line", " line") for piece in pieces)))


def _replies_by_version(mode: RunMode, asked: Sequence[Cases]) -> list[dict[int, list[Reply]]]:
    """Return each exercise's replies by version of the answer.

    Hidden cases run in a separate process, so that they cannot leak into the visible cases'
    feedback.
    """
    processes: dict[tuple[bool, tuple[str, ...]], Cases] = {}
    for question in (question for cases in asked for question in cases):
        allows = tuple(sorted(n for n in question.source.spec.allows if n.startswith("mk.")))
        processes.setdefault((question.hidden, allows), []).append(question)
    replies: dict[tuple[int, int], Reply] = {}  # by version, and the question's identity
    for (hidden, allows), together in sorted(processes.items()):
        if hidden:  # its cells' errors could quote a hidden case too
            mode = replace(mode, failures=deepcopy(mode.failures))
        got = ReplyCollector(mode, [question.request for question in together], allows).replies()
        replies |= {(version, id(together[n])): reply for (version, n), reply in got.items()}

    def versions(cases: Cases) -> dict[int, list[Reply]]:
        whole = (v for v in VERSIONS if all((v, id(question)) in replies for question in cases))
        found = {v: [replies[v, id(question)] for question in cases] for v in whole}
        return {version: got for version, got in found.items() if got[0] != ABSENT}

    return list(map(versions, asked))


def _program_structure(
    cases: Cases, replies: list[Reply], result: Grade, worker: Worker, timeout: float
) -> tuple[Model | None, str]:
    """Return the program to show in the feedback, and the label of its case.

    That case is the first visible one that failed, or else the first one.
    """
    drawable = [
        (bool(part.met), question.label, reply.saved)
        for question, reply, part in zip(cases, replies, result.parts, strict=False)
        if isinstance(reply, MadeProgram) and not question.hidden
    ]
    if not drawable:
        return None, ""
    _, label, saved = min(drawable, key=lambda case: case[0])
    structure = structure_of(saved, worker, timeout)
    return (
        structure if len(str(STORED.unstructure(structure))) < _MAX_STRUCTURE_SIZE else None
    ), label


def _upgraded(
    code: list[Statement], files: Files, silent_too: bool
) -> tuple[list[Statement], Files]:
    """Return the code and the files with older TVM spellings rewritten, in memory only."""
    results = upgrade([statement.code for statement in code], silent_too=silent_too)
    newer = dict(files)
    for name, file in _modules_used(code, files).items():
        (module,) = upgrade([file.text], silent_too=silent_too)
        if module.changes:
            newer[name] = file.encode(module.code)
    return [replace(s, code=result.code) for s, result in zip(code, results, strict=True)], newer


def _old_spellings(code: list[Statement], files: Files) -> dict[str, list[str]]:
    """Return the older TVM spellings in each statement and imported module, keyed by its text."""
    modules = ([file.text] for file in _modules_used(code, files).values())
    return {
        text: [f"{change}."[:200] for change in result.changes]
        for pieces in ([statement.code for statement in code], *modules)
        for text, result in zip(pieces, upgrade(pieces), strict=True)
    }


def _with_spelling_warning(
    grade: Grade, found: dict[str, list[str]], needed_upgrade: bool
) -> Grade:
    """Add a warning that lists the answer's older spellings, or the file's if it needed them."""
    own = [text for text in found if f"def {grade.id}(" in text]
    texts = [*own, *found] if needed_upgrade else own
    lines = list(dict.fromkeys(line for text in texts for line in found[text]))[:_MAX_LISTED]
    if not lines or grade.status == "missing":
        return grade
    cause = "This answer has spellings from an older TVM. They cost no marks."
    advice = "`mlckit upgrade FILE` rewrites them for you."
    warning = Finding("outdated-spelling", cause, "\n".join(lines), advice)
    return replace(grade, findings=sort_findings([*grade.findings, warning]))


def _modules_used(code: Sequence[Statement], files: Files) -> dict[str, Decoded]:
    """Return the submitted modules that the code imports, directly or indirectly, by file name."""
    used = {}
    texts = ["\n".join(statement.code for statement in code)]
    for text in texts:
        names = imported_modules(text)
        for name, data in files.items():
            if name.endswith(".py") and name not in used and names & {*name[:-3].split("/")}:
                with suppress(ValueError):  # it is not text
                    used[name] = decode_python(data)
                    texts.append(used[name].text)
    return used
