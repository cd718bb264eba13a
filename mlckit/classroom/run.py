"""`mlckit grade`: stores the new uploads, and then derives every result from all stored uploads.

A grade is therefore a function of the uploads, the exercises and the overrides. It does not depend
on the order in which the commands were run.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlckit.classroom.intake.archives import FileOpener
from mlckit.classroom.intake.downloads import gather
from mlckit.classroom.intake.roster import Submission, submissions
from mlckit.classroom.results.gradebook import Gradebook
from mlckit.classroom.results.overrides import (
    Override,
    OverrideVersions,
    apply_overrides,
    read_overrides,
    removed_students,
)
from mlckit.classroom.results.pages import Place, leaderboard_warnings, places
from mlckit.classroom.results.people import People
from mlckit.classroom.results.result import Result
from mlckit.classroom.results.sheets import FORMATS, write_table
from mlckit.classroom.results.state import RunState, with_earlier_result
from mlckit.classroom.results.store import COLUMN_ALONE, GRADEBOOK, LEADERBOARD, Store
from mlckit.classroom.runner.batch import DaskExecutor, Executor, LocalExecutor, grade_submissions
from mlckit.classroom.runner.settings import Record, Settings, new_seed
from mlckit.classroom.runner.submission import untimed_exercises, with_speeds
from mlckit.core.backend import resolve
from mlckit.files import write_atomically
from mlckit.grading.cases import questions
from mlckit.grading.catalogue import ExerciseError, Source, choose
from mlckit.text import require_encoding, some_of

_REPORT_SECONDS = 2  # between rewrites of results.json
_PATH_OPTIONS = ("source", "gradebook", "groups")

# Takes the number of steps and a label, and provides a function to call after each step.
ShowProgress = Callable[[int, str], AbstractContextManager[Callable[[], None]]]


@dataclass(frozen=True)
class Options:
    """The command-line options of `mlckit grade`."""

    paths: Sequence[Path]
    given: Mapping[str, Any]  # the options that were typed, named as the fields of `RunState` are
    jobs: int | None
    scheduler: str | None
    out: Path | None
    leaderboard: bool
    add: bool
    trust_submissions: bool

    def applied_to(self, earlier: RunState | None) -> RunState:
        """Return the state of the earlier run, updated with the options that were given now."""
        if self.add and not earlier:
            raise ValueError("--add needs --out, with the results of an earlier run in it.")
        if not self.paths and not earlier:
            raise ValueError("Name the submissions, or pass --out with an earlier run's results.")
        state = earlier or RunState(seed=new_seed())
        changes: dict[str, Any] = {
            name: str(Path(value).expanduser().resolve()) if name in _PATH_OPTIONS else value
            for name, value in self.given.items()
            if hasattr(state, name)
        }
        return replace(state, **changes)


@dataclass
class Outcome:
    """The results of a grading run, with the counts and the warnings to print."""

    seed: int
    results: list[Result] = field(default_factory=list)
    graded: int = 0
    reused: int = 0  # results from an earlier run
    filled: int = 0  # rows of the gradebook
    upload: Path | None = None  # the sheet to import
    warnings: list[str] = field(default_factory=list)

    @property
    def not_graded(self) -> list[Result]:
        """The results that lack a score because the grader failed."""
        return [result for result in self.results if result.grader_failed]


def grade_class(options: Options, show_progress: ShowProgress) -> Outcome:
    """Grade a class. An invalid option raises ValueError or OSError before grading starts."""
    with tempfile.TemporaryDirectory(prefix="mlckit-uploads-") as scratch:
        run = _GradingRun(options, show_progress, Path(scratch))
        with closing(run.executor()) as executor:
            run.add_uploads()
            to_time = run.grade_all(executor)
        run.time_answers(to_time)  # last, because other work would disturb the timings
    return run.write_results()


class _GradingRun:
    """One run of `mlckit grade`. `grade_class` calls its stages in order."""

    def __init__(self, options: Options, show_progress: ShowProgress, scratch: Path) -> None:
        """Validate the options. Without --out, the uploads are kept in the folder `scratch`."""
        self.options = options
        self.show_progress = show_progress
        self.store = store = Store(options.out or scratch)
        self.state = state = options.applied_to(store.state)
        self.outcome = Outcome(state.seed)
        self.sources = choose(state.source, state.exercises, state.chapter)
        resolve(state.target)
        require_encoding(state.encoding)
        if options.leaderboard and all(each.spec.timed is None for each in self.sources):
            raise ValueError("--leaderboard needs an exercise that is timed, such as fast_matmul.")
        self.gradebook = _open_gradebook(options, state)
        self.people = People([], FORMATS[0])
        if self.gradebook:
            self.people = self.gradebook.people
            self.outcome.warnings += self.gradebook.notes
        self.overrides: list[Override] = []
        if store.overrides_file.exists():
            self.overrides, notes = read_overrides(store.overrides_file, state.encoding)
            self.outcome.warnings += notes

        own = (options.out, state.source, state.gradebook, state.groups)
        self.own_paths = [Path(path) for path in own if path]
        self.settings = Settings(
            state.seed,
            state.timeout,
            state.target,
            state.memory_mb,
            secret=tuple(
                str(path.resolve()) for path in (*options.paths, *self.own_paths, scratch)
            ),
            trusted=options.trust_submissions,
        )
        if state.source:
            for each in self.sources:
                _require_working(each, state.seed)

        self.submissions: list[Submission] = []
        self._done: dict[str, Result] = {}
        self._migrated: set[str] = set()

    def executor(self) -> Executor:
        """Return the executor for students' code. Raise ValueError if it cannot be isolated."""
        address = self.options.scheduler
        if not address or self.options.leaderboard:  # timing always runs on this machine
            self.settings.require_isolation()
        if address:
            return DaskExecutor(self.settings, address)
        return LocalExecutor(self.settings, self.options.jobs)

    def add_uploads(self) -> None:
        """Store this command's uploads, and group all the stored uploads by student."""
        paths = self.options.paths
        uploads = self.store.uploads
        with closing(FileOpener(self.own_paths, self.state.encoding)) as opener:
            answers = [source.id for source in self.sources]
            known = {upload.owner.name for upload in uploads.all if not upload.owner.system}
            found = gather(paths, opener, answers, self.people.fits, known)
            for source in self.sources:
                if source.missing_extras and any(each.mentions(source.id) for each in found):
                    source.require_extras()
            if self.options.out:
                self.state = self.store.begin(self.state)
            if found:
                uploads.add(found, paths[0].resolve().name)
        self.submissions, notes = submissions(uploads, self.people.fits, self.people.members)
        self.outcome.warnings += notes
        if not self.submissions:
            raise ValueError(f"{uploads.folder} holds no uploads. Name the submissions.")
        if self.options.out:  # so that the sheets do not depend on the order of the commands
            self.submissions.sort(key=lambda work: (work.student.casefold(), work.student))

    def grade_all(self, executor: Executor) -> list[tuple[Submission, Record]]:
        """Grade every submission, and return those that still need timing for the leaderboard."""
        to_grade = []
        for work in self.submissions:
            if work.has_only_a_result:
                self._add_result(work, Record({}))
                self.outcome.reused += 1
            else:
                to_grade.append(work)
        to_time = []
        due = 0.0
        with self.show_progress(len(to_grade), "Grading") as advance:
            for work, record, is_new in grade_submissions(
                to_grade, self.sources, self.settings, executor, self.store.load_record
            ):
                self._add_result(work, record, is_new)
                self.outcome.reused += not is_new
                self.outcome.graded += is_new and record == record.without_ungraded()
                if self.options.leaderboard and untimed_exercises(record, self.sources):
                    to_time.append((work, record))
                if self.options.out and is_new and time.monotonic() > due:
                    so_far, _ = self._results(OverrideVersions(self.state))
                    with suppress(PermissionError):  # the sheet so far may be open in Excel
                        self.store.write_scores(so_far, self.state.seed, complete=False)
                    due = time.monotonic() + _REPORT_SECONDS
                advance()
        return to_time

    def time_answers(self, to_time: Sequence[tuple[Submission, Record]]) -> None:
        """Time the submissions for the leaderboard, one at a time."""
        with self.show_progress(len(to_time), "Timing") as advance:
            for work, record in to_time:
                try:
                    record = with_speeds(work, record, self.sources, self.settings)
                except Exception as error:  # the scores must be written whatever happens here
                    self.outcome.warnings.append(f"{work.student} was not timed: {error!r:.200}")
                self._add_result(work, record)
                advance()

    def write_results(self) -> Outcome:
        """Apply the overrides, write the results folder if there is one, and return the outcome."""
        outcome = self.outcome
        store = self.store
        warnings = outcome.warnings
        versions = OverrideVersions(self.state)
        results, override_warnings = self._results(versions)
        if not results:
            raise ValueError("overrides.csv removes every student, so there is nothing to write.")
        outcome.results = results
        warnings += [f"{r.student}: {text}" for r in results for text in r.discrepancies]
        if kept := [r.student for r in results if r.student in self._migrated]:
            warnings.append(
                "These keep scores from an earlier mlckit, which did not keep their files: "
                f"{some_of(kept)}. Pass all their submissions once more to grade them again."
            )
        warnings += override_warnings
        warnings += _unanswered_warnings(results, self.sources)
        leaderboard = store.folder / LEADERBOARD
        is_ranked = self.options.leaderboard or leaderboard.exists()
        if is_ranked:
            warnings += leaderboard_warnings(results, self.sources)
        if not self.options.out:
            return outcome

        if is_ranked:
            write_atomically(leaderboard, write_table([Place._fields, *places(results)]))
        state = replace(self.state, marked=versions.marked)
        store.save_state(state)
        warnings += store.write_gradebook(self._fill_gradebook())
        warnings += store.write_feedback(results)
        store.write_class_pages(results, self.sources, state.seed, warnings)
        # The pages now show these versions, so a row that is written from now on is about them.
        shown = {name: state.shown.get(name, {}) | r.versions for name, r in self._done.items()}
        store.save_state(replace(state, shown=shown))
        store.write_scores(results, state.seed, complete=True)
        return outcome

    def _fill_gradebook(self) -> dict[str, bytes | None]:
        """Return the filled copies of the gradebook by file name, or {} if there is none."""
        if not self.gradebook:
            return {}
        outcome = self.outcome
        folder = self.store.folder
        earlier = None
        with suppress(ValueError, OSError):
            earlier = Gradebook(folder / GRADEBOOK, self.state.column, encoding=self.state.encoding)
        filled = self.gradebook.fill(outcome.results, earlier)
        outcome.filled = filled.count
        outcome.warnings += filled.warnings
        outcome.upload = folder / (COLUMN_ALONE if filled.column_alone else GRADEBOOK)
        return {GRADEBOOK: filled.data, COLUMN_ALONE: filled.column_alone}

    def _add_result(self, work: Submission, record: Record, is_new: bool = True) -> None:
        """Record one student's result, and store its record if that is new."""
        if work.result:
            record, is_used = with_earlier_result(work, record)
            if is_used:
                self._migrated.add(work.student)
        self._done[work.student] = Result.of(work, record, self.sources)
        if self.options.out and is_new:
            self.store.save_record(work.student, work.id, record)

    def _results(self, versions: OverrideVersions) -> tuple[list[Result], list[str]]:
        """Return the results so far with overrides applied, and warnings about the overrides."""
        state = self.state
        results = [
            replace(self._done[work.student], late_penalty=state.late_penalty)
            for work in self.submissions
            if work.student in self._done
        ]
        removed = removed_students(results, self.overrides, self.people)
        if not state.exercises and state.chapter is None:
            staying = [result for result in results if result.student not in removed]
            ids = _in_answered_chapters(staying, self.sources)
            results = [
                replace(r, grades=tuple(g for g in r.grades if g.id in ids)) for r in results
            ]
        written = {source.id for source in self.sources if source.is_written}
        results, warnings = apply_overrides(results, self.overrides, self.people, versions, written)
        return [result for result in results if result.uploader[0] not in removed], warnings


def _open_gradebook(options: Options, state: RunState) -> Gradebook | None:
    """Open the export to fill. Return None if none was given, or the saved path is gone."""
    name = options.given.get("gradebook", state.gradebook)
    if not name or not Path(name).exists():
        if any(map(options.given.get, ("column", "scale", "groups"))):
            raise ValueError("--column, --scale and --groups go with --gradebook.")
        return None
    path = Path(name)
    if not options.out:
        raise ValueError(f"--gradebook needs --out DIR. The filled copy goes to DIR/{GRADEBOOK}.")
    if path.resolve() in [(options.out / name).resolve() for name in (GRADEBOOK, COLUMN_ALONE)]:
        raise ValueError(f"The filled copy would replace {path}. Pass the export.")
    groups = Path(state.groups) if state.groups else None
    if groups and not groups.exists():
        raise ValueError(f"The list of groups, {groups}, has gone. Pass --groups again.")
    return Gradebook(path, state.column, state.scale, state.encoding, groups)


def _require_working(source: Source, seed: int) -> None:
    """Raise ExerciseError if an exercise is broken, before it can fail every student."""
    try:
        if not source.is_written and not source.missing_extras:
            questions(source, seed)
    except ExerciseError:
        raise
    except Exception as error:  # the author's own code can raise anything
        raise ExerciseError(f"The exercise {source.id} fails: {error!r}") from error


def _in_answered_chapters(results: Sequence[Result], sources: Sequence[Source]) -> set[str]:
    """Return the ids of the exercises in each chapter that some student has answered."""
    chapters = {s.chapter for s in sources if any(s.id in result.answered for result in results)}
    if not chapters and any(result.pending for result in results):
        return {source.id for source in sources}  # otherwise ungraded students would total 0
    return {source.id for source in sources if source.chapter in chapters}


def _unanswered_warnings(results: Sequence[Result], sources: Sequence[Source]) -> Iterator[str]:
    """Yield warnings that name the students with no answer to a written question."""
    for source in sources:
        names = [
            result.student
            for result in results
            if source.is_written and result.file and not result.problem
            if any(grade.id == source.id and grade.status == "missing" for grade in result.marks)
        ]
        if names:
            yield f"No answer to {source.id} was found, so it counts as 0: {some_of(names)}."
