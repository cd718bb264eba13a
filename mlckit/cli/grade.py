"""`mlckit grade`, its summary in the terminal, and the hidden command `autograde`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from mlckit.cli.common import (
    AsJson,
    Chapter,
    Exercises,
    From,
    exercise_ids,
    progress_bar,
    say,
    table,
    usage_errors,
)
from mlckit.files import load_tvm_without_torch, write_atomically
from mlckit.text import some_of

if TYPE_CHECKING:
    from mlckit.classroom.results.result import Result
    from mlckit.classroom.run import Outcome

_MAX_COLUMNS = 4  # of exercises, beside the totals


def grade(
    context: Context,
    paths: Annotated[
        list[Path] | None,
        Argument(exists=True, help="Notebooks, .py files, folders, zips or tar files."),
    ] = None,
    exercises: Exercises = "",
    chapter: Chapter = None,
    source: From = None,
    target: Annotated[str, Option(help="cuda makes a real GPU count; sim leaves it out.")] = "cpu",
    as_json: AsJson = False,
    out: Annotated[
        Path | None,
        Option(file_okay=False, help="Keeps the class: its uploads, options and results."),
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, help="For the random inputs. Default: --out's, or a new one.")
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, max=256, help="Submissions at once. Default: one for each core.")
    ] = None,
    timeout: Annotated[
        float, Option(min=0.1, max=86400, help="CPU seconds for each cell and answer.")
    ] = 30,
    memory_mb: Annotated[
        int, Option("--memory", min=128, help="Megabytes for a student's code.")
    ] = 1024,
    late_penalty: Annotated[
        float | None, Option(min=0, max=100, help="Per cent off a late score.")
    ] = None,
    gradebook: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="A Canvas or Moodle export to fill.")
    ] = None,
    column: Annotated[str | None, Option(help="The gradebook's column to fill.")] = None,
    scale: Annotated[
        bool, Option("--scale/--no-scale", help="Convert to that column's points.")
    ] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Grade on this Dask scheduler's workers.")
    ] = None,
    leaderboard: Annotated[
        bool, Option("--leaderboard", help="Then time right answers, one at a time. No points.")
    ] = False,
    add: Annotated[bool, Option("--add", help="Stop unless --out already holds a class.")] = False,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of sheets, and of names in a zip, such as gbk.")
    ] = None,
    groups: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="A CSV of each student's group.")
    ] = None,
    trust_submissions: Annotated[
        bool,
        Option("--trust-submissions", help="Grade even where students' code cannot be isolated."),
    ] = False,
) -> None:
    """Grade one student or a class. By default, every chapter that has an answer in the files."""
    load_tvm_without_torch()
    from mlckit.classroom.run import Options, grade_class

    # An option that is left at its default must not replace the value that --out remembers.
    given = {
        name: value
        for name, value in context.params.items()
        if (origin := context.get_parameter_source(name)) and origin.name != "DEFAULT"
        if name != "exercises"
    }
    ids = tuple(exercise_ids(exercises))
    if ids or chapter is not None:  # the two together make one choice
        given.update(exercises=ids, chapter=chapter)
    options = Options(paths or (), given, jobs, scheduler, out, leaderboard, add, trust_submissions)
    try:
        # What an exercise prints must stay out of the JSON.
        with usage_errors(), redirect_stdout(sys.stderr):
            outcome = grade_class(options, progress_bar)
    except KeyboardInterrupt:
        say("Stopped. The same command grades the rest." if out else "Stopped.", error=True)
        os._exit(130)  # the workers exit with this process
    _print_outcome(outcome, out, as_json)
    raise Exit(1 if outcome.not_graded else 0)


def autograde(folder: Path) -> None:
    """Grade the one submission in Gradescope's folder. The zip's `run_autograder` starts this."""
    load_tvm_without_torch()  # the container has no memory for PyTorch too
    from mlckit.classroom import gradescope

    results = gradescope.autograde(folder)
    write_atomically(folder / "results/results.json", json.dumps(results).encode())
    os._exit(0)  # without waiting for an exercise that ran out of time


def _print_outcome(outcome: Outcome, out: Path | None, in_json: bool) -> None:
    """Print a run's results and warnings. With JSON, the warnings go to standard error."""
    from mlckit.classroom.results.pages import protection_summary
    from mlckit.classroom.results.result import as_json

    if in_json:
        print(json.dumps(as_json(outcome.results, outcome.seed), indent=1))
    else:
        _print_results(outcome.results)
    notes = [*outcome.warnings, f"Seed {outcome.seed}. {protection_summary(outcome.results)}"]
    if out:
        notes.append(
            f"{outcome.graded} graded, {outcome.reused} unchanged. Open {out / 'class.html'}"
        )
    if outcome.upload:
        scores = "1 score is" if outcome.filled == 1 else f"{outcome.filled} scores are"
        ready = ", ready to upload" if outcome.filled else " so far"
        notes.append(f"{scores} in {outcome.upload}{ready}.")
        if waiting := [result.student for result in outcome.results if result.pending]:
            notes.append(f"It lacks those who are unmarked or not graded: {some_of(waiting)}.")
    for note in notes:
        say(note, error=in_json)
    if failed := outcome.not_graded:
        names = some_of([result.student for result in failed])
        cause = failed[0].problem or ""
        say(f"mlckit: no score for {names}. {cause}".strip(), error=True)
        say("Fix the cause, and grade them again.", error=True)


def _print_results(results: Sequence[Result]) -> None:
    """Print one student in full, or a class with a row for each student."""
    from mlckit.classroom.results.pages import places

    if len(results) == 1:
        _print_student(results[0])
    else:
        _print_class(results)
    if board := places(results):
        rows = ((p.exercise, p.rank, p.student, f"{p.times_numpy:.2f}×") for p in board)
        table(("leaderboard", "rank", "student", "speed ÷ NumPy's"), rows)
    if not results[0].grades and not all(result.problem for result in results):
        say("No function here is named after an exercise. See `mlckit list`, and --from.")


def _out_of(result: Result) -> str:
    """Format a result's total, such as "7/10 so far"."""
    if result.score is None:
        return result.total
    return f"{result.score}/{result.max_score}" + (" so far" if result.pending else "")


def _print_student(result: Result) -> None:
    from mlckit.classroom.results.feedback import remarks
    from mlckit.grading.grade import UNSCORED

    say(f"{result.file}: {_out_of(result)}")
    for remark in remarks(result):
        say(remark)
    if result.problem or not result.grades:
        return
    rows = [
        (g.id, g.status, f"{'–' if g.status in UNSCORED else g.score}/{g.max_score}", g.ran_on)
        for g in result.marks
    ]
    table(("exercise", "status", "score", "ran on"), rows)
    for grade in result.marks:
        if grade.findings or (grade.id in result.answered and grade.message):
            say(f"\n{grade.id}")
            for finding in grade.findings or [grade.message]:
                say(finding)


def _print_class(results: Sequence[Result]) -> None:
    from mlckit.classroom.results.result import shown_score

    shown = len(results[0].grades) if len(results[0].grades) <= _MAX_COLUMNS else 0
    rows = []
    for r in results:
        scores = _out_of(r), *map(shown_score, r.marks[:shown])
        rows.append((r.student, *scores, "problem" if r.problem else "late" if r.late else ""))
    table(("student", "score", *(grade.id for grade in results[0].grades[:shown]), ""), rows)
    for result in results:
        for remark in filter(None, [result.problem, *result.all_notes]):
            say(f"{result.student}: {remark}")
