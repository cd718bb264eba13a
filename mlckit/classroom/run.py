"""`mlckit grade`: from the paths to the results, step by step."""

import secrets
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlckit.classroom.intake.archives import Shelf
from mlckit.classroom.intake.roster import Submission, gather
from mlckit.classroom.marking.batch import Local, mark_class
from mlckit.classroom.marking.cluster import Cluster
from mlckit.classroom.marking.settings import Settings
from mlckit.classroom.marking.submission import Record
from mlckit.classroom.marking.timing import add_speeds, untimed
from mlckit.classroom.results import leaderboard
from mlckit.classroom.results.gradebook import Gradebook
from mlckit.classroom.results.overrides import adjusted, doubts
from mlckit.classroom.results.result import Result
from mlckit.classroom.results.store import GRADEBOOK, LEADERBOARD, Store
from mlckit.classroom.terminal import progress_bar
from mlckit.files import write_atomically
from mlckit.grading.cases import questions
from mlckit.grading.catalogue import ExerciseError, Source, choose
from mlckit.runtime.targets import resolve

_REPORT_SECONDS = 2  # between rewrites of results.json


@dataclass(frozen=True, kw_only=True)
class Options:
    paths: Sequence[Path]
    exercises: Sequence[str]
    chapter: str | None
    source: Path | None
    target: str
    seed: int | None
    timeout: float
    memory_mb: int
    jobs: int | None
    scheduler: str | None
    out: Path | None
    late_penalty: float | None
    gradebook: Path | None
    column: str | None
    scale: bool
    leaderboard: bool = False


@dataclass
class Outcome:
    seed: int
    results: list[Result] = field(default_factory=list)
    reused: int = 0  # results from an earlier run
    filled: int = 0  # rows of the gradebook
    warnings: list[str] = field(default_factory=list)


def grade_class(options: Options) -> Outcome:
    """Whatever is wrong with the call raises ValueError or OSError before any grading starts."""
    sources = choose(options.source, options.exercises, options.chapter)
    resolve(options.target)
    if options.leaderboard and all(source.spec.timed is None for source in sources):
        raise ValueError("--leaderboard needs an exercise that is timed, such as fast_matmul.")
    store = Store(options.out) if options.out else None
    gradebook, overrides = _gradebook(options), store.overrides() if store else []
    given = {"seed": options.seed, "late_penalty": options.late_penalty}
    chosen: dict[str, Any] = {"seed": secrets.randbelow(10**6), "late_penalty": 0}
    chosen |= (store.remembered if store else {}) | {
        k: v for k, v in given.items() if v is not None
    }
    outcome, late_penalty = Outcome(chosen["seed"]), chosen["late_penalty"]
    ours = [path for path in (options.out, options.source, options.gradebook) if path]
    secret = tuple(str(path.resolve()) for path in (*options.paths, *ours))
    settings = Settings(outcome.seed, options.timeout, options.target, options.memory_mb, secret)
    for source in sources if options.source else ():
        _try_exercise(source, settings.seed)

    done: dict[str, Result] = {}
    to_time: list[tuple[Submission, Record]] = []
    with closing(Shelf(leave_out=ours)) as shelf:
        submissions = gather(options.paths, shelf, [source.id for source in sources])

        def results_so_far() -> list[Result]:
            results = [done[work.student] for work in submissions if work.student in done]
            if not options.exercises and options.chapter is None:
                results = _answered_chapters_only(results, sources)
            return [adjusted(result, overrides, late_penalty) for result in results]

        address = options.scheduler
        markers = Cluster(settings, address) if address else Local(settings, options.jobs)
        with closing(markers), progress_bar(len(submissions)) as advance:
            if store:
                store.begin(outcome.seed, late_penalty)
            recall, due = store.recall if store else lambda work: None, 0.0
            for work, record, is_new in mark_class(submissions, sources, settings, markers, recall):
                done[work.student] = Result.of(work, record, sources)
                outcome.reused += not is_new
                if options.leaderboard and untimed(record, sources):
                    to_time.append((work, record))
                if store and is_new:
                    store.keep(work, record)
                    if time.monotonic() > due:
                        store.write_scores(results_so_far(), outcome.seed, complete=False)
                        due = time.monotonic() + _REPORT_SECONDS
                advance()

        # Here, one at a time, and only now: any other work would disturb the timing.
        with progress_bar(len(to_time), "Timing") as advance:
            for work, record in to_time:
                try:
                    add_speeds(work, record, sources, settings)
                except Exception as error:  # the scores must be written whatever happens here
                    outcome.warnings.append(f"{work.student} was not timed: {error!r:.200}")
                done[work.student] = Result.of(work, record, sources)
                if store:
                    store.keep(work, record)
                advance()

    outcome.results = results_so_far()
    outcome.warnings += doubts(overrides, outcome.results)
    if options.leaderboard or (store and (store.folder / LEADERBOARD).exists()):
        outcome.warnings += leaderboard.left_off(outcome.results, sources)
        if store:
            write_atomically(store.folder / LEADERBOARD, leaderboard.as_csv(outcome.results))
    if store and gradebook:
        filled = gradebook.fill(outcome.results)
        write_atomically(store.folder / GRADEBOOK, filled.data)
        outcome.filled, outcome.warnings = filled.count, outcome.warnings + filled.warnings
    if store:
        store.write_pages(outcome.results, outcome.seed, outcome.warnings)
        store.write_scores(outcome.results, outcome.seed, complete=True)
    return outcome


def _gradebook(options: Options) -> Gradebook | None:
    if not options.gradebook:
        if options.column or options.scale:
            raise ValueError("--column and --scale go with --gradebook.")
        return None
    if not options.out:
        raise ValueError(f"--gradebook needs --out DIR. The filled copy goes to DIR/{GRADEBOOK}.")
    if options.gradebook.resolve() == (options.out / GRADEBOOK).resolve():
        raise ValueError(f"The filled copy would replace {options.gradebook}. Pass the export.")
    return Gradebook(options.gradebook, options.column, options.scale)


def _try_exercise(source: Source, seed: int) -> None:
    """A fault in an exercise should stop the run, and not fail each student in turn."""
    try:
        questions(source, seed)
    except ExerciseError:
        raise
    except Exception as error:  # the author's own code can raise anything
        raise ExerciseError(f"The exercise {source.id} fails: {error!r}") from error


def _answered_chapters_only(results: list[Result], sources: Sequence[Source]) -> list[Result]:
    chapters = {s.chapter for s in sources if any(s.id in result.answered for result in results)}
    ids = {source.id for source in sources if source.chapter in chapters}
    return [replace(r, grades=tuple(g for g in r.grades if g.id in ids)) for r in results]
