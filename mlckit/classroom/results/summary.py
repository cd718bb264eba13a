"""A grading run's outcome, in the terminal."""

from collections.abc import Sequence

from mlckit.classroom.results.leaderboard import places
from mlckit.classroom.results.pages import remarks
from mlckit.classroom.results.result import Result
from mlckit.classroom.terminal import say, table

_MAX_COLUMNS = 4  # of exercises, beside the totals


def print_results(results: Sequence[Result]) -> None:
    """One student in full, or a class with a row each."""
    if len(results) == 1:
        _print_student(results[0])
    else:
        _print_class(results)
    if board := places(results):
        rows = ((p.exercise, p.rank, p.student, f"{p.times_numpy:.2f}×") for p in board)
        table(("leaderboard", "rank", "student", "speed ÷ NumPy's"), rows)
    if not results[0].grades and not all(result.problem for result in results):
        say("No function here is named after an exercise. See `mlckit list`, and --from.")


def _print_student(result: Result) -> None:
    say(f"{result.file}: {result.score}/{result.max_score}")
    for remark in remarks(result):
        say(remark)
    if result.problem or not result.grades:
        return
    rows = [
        (g.id, g.status, f"{result.score_of(g)}/{g.max_score}", g.ran_on) for g in result.grades
    ]
    table(("exercise", "status", "score", "ran on"), rows)
    for graded in (
        g for g in result.grades if g.findings or (g.id in result.answered and g.message)
    ):
        say(f"\n{graded.id}")
        for finding in graded.findings or [graded.message]:
            say(finding)


def _print_class(results: Sequence[Result]) -> None:
    shown = len(results[0].grades) if len(results[0].grades) <= _MAX_COLUMNS else 0
    rows = (
        (
            *(r.student, f"{r.score}/{r.max_score}", *map(r.score_of, r.grades[:shown])),
            "problem" if r.problem else "late" if r.late else "",
        )
        for r in results
    )
    table(("student", "score", *(grade.id for grade in results[0].grades[:shown]), ""), rows)
    for result in results:
        for remark in filter(None, [result.problem, *result.notes]):
            say(f"{result.student}: {remark}")
