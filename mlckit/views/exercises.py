"""An exercise, its hints, its grade, and a student's progress."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from mlckit import display
from mlckit.grading.exercise import Exercise, Hints
from mlckit.grading.grade import UNSCORED, Grade, Part, tidy
from mlckit.grading.progress import Entry, Progress
from mlckit.text import plural
from mlckit.views.page import render
from mlckit.views.prose import prose_html
from mlckit.views.reports import findings_text
from mlckit.views.timings import duration

GLYPHS = {"passed": "✓", "partial": "◐", "failed": "✗", "missing": "○"}
GLYPHS |= {"unmarked": "…", "not graded": "!"}
_HEADLINES = {
    "passed": "Passed",
    "partial": "Partly right",
    "failed": "Not right yet",
    "missing": "To do",
    "unmarked": "Not marked yet",
    "not graded": "Not graded",
}
_LAST_HINT = "That was the last hint."
_SOLUTION = " To read a solution, print this exercise's `.solution_source`."


def _status(part: Part) -> str:
    return {True: "passed", False: "failed", None: "missing"}[part.met]


def _marks(part: Part) -> str:
    return f"{tidy(part.score)}/{tidy(part.max_score)}" if part.max_score else "required"


@display.html.register
def _exercise_html(exercise: Exercise) -> str:
    return render("exercise.html", exercise=exercise, statement=prose_html(exercise.statement))


@display.text.register
def _exercise_text(exercise: Exercise) -> str:
    return f"{exercise.id}: {exercise.title} ({exercise.points} points)\n\n{exercise.statement}"


@display.text.register
def _hints_text(hints: Hints) -> str:
    lines = [f"Hint {n} of {hints.total}: {hint}" for n, hint in enumerate(hints.shown, 1)]
    if len(lines) == hints.total:
        lines.append(_LAST_HINT + _SOLUTION if hints.has_solution else _LAST_HINT)
    return "\n\n".join([f"For `{hints.id}`:", *lines] if hints.id else lines)


@display.html.register
def _hints_html(hints: Hints) -> str:
    return render("prose.html", prose=prose_html(_hints_text(hints)))


def _on_device(grade: Grade) -> list[str]:
    if not (device := grade.also_ran_on):
        return []
    if not device.ok:
        verb = "cannot run" if device.findings[0].kind == "unsupported" else "fails"
        return [f"It {verb} on {device.ran_on}: {device.findings[0].message}"]
    if not device.seconds:
        return [f"Also right on {device.ran_on}."]
    time = f"{duration(device.seconds)} on {device.timed_on}"
    return [f"Also right on {device.ran_on}, where one call takes {time}."]


def _speed(grade: Grade) -> list[str]:
    if not (speed := grade.speed):
        return []
    if not (speed.seconds and speed.numpy_seconds):
        return [f"Not timed at {speed.case}, which costs no points. {speed.problem}"]
    return [
        f"Speed: {speed.ratio:.2f}× NumPy's, at {speed.case}. It does not count for points.",
        f"One call takes {duration(speed.seconds)}, and NumPy's {duration(speed.numpy_seconds)}, "
        f"with {plural(speed.threads or 0, 'thread')} and {speed.blas}.",
    ]


def look_of(status: str) -> str:
    """The status whose colour this one has."""
    return "missing" if status in UNSCORED else status


def grade_parts(grade: Grade) -> dict[str, object]:
    """What the `grade` macro in parts.html draws."""
    score = "" if grade.status in UNSCORED else f"{grade.score} of "
    return {
        "grade": grade,
        "look": look_of(grade.status),
        "detail": f"{grade.id}: {score}{grade.max_score} points",
        "ran_on": grade.ran_on if grade.parts else "",
        "notes": _on_device(grade) + _speed(grade),
        "parts": [(_status(part), part.title, _marks(part)) for part in grade.parts],
        "glyphs": GLYPHS,
        "headline": _HEADLINES[grade.status],
    }


@display.html.register
def _grade_html(grade: Grade) -> str:
    return render("grade.html", card=grade_parts(grade))


@display.text.register
def _grade_text(grade: Grade) -> str:
    lines = [f"{grade.id}: {grade.status}, {grade.score}/{grade.max_score} on {grade.ran_on}"]
    lines += [f"  {GLYPHS[_status(part)]} {part.title} ({_marks(part)})" for part in grade.parts]
    lines += [*filter(None, [grade.message]), *findings_text(grade.findings)]
    return "\n".join(lines + _on_device(grade) + _speed(grade))


def _points(entries: Sequence[Entry]) -> str:
    return f"{tidy(sum(e.score for e in entries))}/{tidy(sum(e.max_score for e in entries))}"


@dataclass(frozen=True)
class _Chapter:
    name: str
    entries: list[Entry]

    @property
    def points(self) -> str:
        return _points(self.entries)


def _current(chapters: Sequence[_Chapter]) -> _Chapter | None:
    """The last chapter that was begun, or the one after it if that is finished."""
    begun = (
        n for n, c in enumerate(chapters) if any(look_of(e.status) != "missing" for e in c.entries)
    )
    onwards = chapters[max(begun, default=0) :]
    unfinished = (
        c for c in onwards if any(e.status not in ("passed", "unmarked") for e in c.entries)
    )
    return next(unfinished, chapters[-1] if chapters else None)


def _summary(progress: Progress) -> str:
    written = [entry for entry in progress.entries if entry.status == "unmarked"]
    passed = f"{len(progress.passed)} of {len(progress.entries) - len(written)} exercises passed"
    summary = f"{passed}, {_points(progress.entries)} points"
    if written:
        points = tidy(sum(entry.max_score for entry in written))
        summary += (
            f". Your instructor marks {plural(len(written), 'written question')}, worth {points}"
        )
    return summary


def _entry_marks(entry: Entry) -> str:
    score = "–" if entry.status == "unmarked" else entry.score
    return f"{score}/{entry.max_score}"


@display.html.register
def _progress_html(progress: Progress) -> str:
    groups = groupby(progress.entries, lambda entry: entry.chapter)
    chapters = [_Chapter(name, list(entries)) for name, entries in groups]
    menu: dict[str, object] = {
        "chapters": chapters,
        "current": _current(chapters),
        "glyphs": GLYPHS,
    }
    menu |= {"marks": _entry_marks, "look": look_of}
    return render("progress.html", summary=_summary(progress), read_at=progress.read_at, **menu)


@display.text.register
def _progress_text(progress: Progress) -> str:
    lines = (f"  {GLYPHS[e.status]} {e.id} ({_entry_marks(e)})" for e in progress.entries)
    return "\n".join([_summary(progress), *lines])
