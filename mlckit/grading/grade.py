"""The grade of one answer, and how it is displayed and stored.

The field names of these records are keys in a results folder's files, so they must not change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from mlckit.core.display import Displayed, render
from mlckit.core.report import findings_text
from mlckit.core.wire import new_converter
from mlckit.grading.catalogue import Source
from mlckit.ir.findings import ElementMap, Finding
from mlckit.ir.records import Row
from mlckit.models.graph import Model
from mlckit.text import duration, plural

Status = Literal["passed", "partial", "failed", "missing", "unmarked", "not graded"]
# An "unmarked" answer waits for the instructor, and "not graded" means that the grader failed.
UNSCORED = ("unmarked", "not graded")

# Converts grades to and from the stored format, which has a finding as its kind, message and map,
# and a loop nest as its list of rows. Folders of format 1 kept no uploads to grade again, so their
# records must stay readable.
STORED = new_converter()

GLYPHS = {
    "passed": "✓",
    "partial": "◐",
    "failed": "✗",
    "missing": "○",
    "unmarked": "…",
    "not graded": "!",
}
_HEADLINES = {
    "passed": "Passed",
    "partial": "Partly right",
    "failed": "Not right yet",
    "missing": "To do",
    "unmarked": "Not marked yet",
    "not graded": "Not graded",
}


@dataclass(frozen=True)
class Part:
    """One line of the rubric, with the points that the answer earned for it."""

    title: str
    met: bool | None  # None if it was not tested, because the values were wrong
    score: float
    max_score: float


@dataclass(frozen=True)
class DeviceRun:
    """The outcome of running a GPU answer on a real GPU as well as on the simulator."""

    ran_on: str
    ok: bool
    seconds: float | None  # for one call, in the first case that ran
    findings: tuple[Finding, ...]
    timed_on: str = "the GPU"


@dataclass(frozen=True)
class Speed:
    """An answer's run time compared with NumPy's, or the reason why it was not timed."""

    case: str
    ratio: float | None = None  # our speed over NumPy's; None where there is a `problem`
    seconds: float | None = None
    numpy_seconds: float | None = None
    threads: int | None = None
    blas: str | None = None
    problem: str | None = None


@dataclass(frozen=True, repr=False)
class Grade(Displayed):
    """The score, rubric lines and findings for one answer. It is truthy if the answer passed."""

    id: str
    status: Status
    score: float
    max_score: int
    ran_on: str
    findings: tuple[Finding, ...] = ()
    parts: tuple[Part, ...] = ()
    message: str = ""  # why an answer is missing, or has no score
    also_ran_on: DeviceRun | None = None
    hidden_findings: tuple[Finding, ...] = ()  # for the instructor alone
    speed: Speed | None = None

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok

    def as_html(self) -> str:
        return render("grade.html", card=grade_card(self))

    def as_text(self) -> str:
        lines = [f"{self.id}: {self.status}, {self.score}/{self.max_score} on {self.ran_on}"]
        lines += [
            f"  {GLYPHS[status]} {title} ({marks})" for status, title, marks in _rubric_lines(self)
        ]
        lines += [*filter(None, [self.message]), *findings_text(self.findings)]
        return "\n".join(lines + _device_notes(self) + _speed_notes(self))


def unscored(source: Source, status: Status, message: str) -> Grade:
    """Return a grade of 0 points for an answer that was not checked, with the reason."""
    ran_on = "sim" if source.spec.gpu else "cpu"
    return Grade(source.id, status, 0, source.spec.points, ran_on, message=message)


def round_score(score: float) -> float:
    """Round a score to two decimal places, and return an int if the result is whole."""
    return round(score) if round(score, 2) == round(score) else round(score, 2)


def color_of(status: str) -> str:
    """Return the status whose colour is used to draw this status."""
    return "missing" if status in UNSCORED else status


def grade_card(grade: Grade) -> dict[str, object]:
    """Return the values that the `grade` macro in parts.html draws."""
    score = "" if grade.status in UNSCORED else f"{grade.score} of "
    return {
        "grade": grade,
        "look": color_of(grade.status),
        "detail": f"{grade.id}: {score}{grade.max_score} points",
        "ran_on": grade.ran_on if grade.parts else "",
        "notes": _device_notes(grade) + _speed_notes(grade),
        "parts": list(_rubric_lines(grade)),
        "glyphs": GLYPHS,
        "headline": _HEADLINES[grade.status],
    }


def _write_row(row: Row) -> list[Any]:
    fields = STORED.unstructure_attrs_asdict(row)
    fields.pop("is_copy", None)  # only a requirement reads it, and never from a stored nest
    return [type(row).__name__, fields]


@STORED.register_structure_hook
def _read_finding(data: Any, _: object) -> Finding:
    picture = data["map"] and STORED.structure(data["map"], ElementMap)
    return Finding.from_text(data["kind"], data["message"], picture)


@STORED.register_structure_hook
def _read_model(data: Any, _: object) -> Model:
    nests = {name: {"name": name, "rows": rows} for name, rows in data["nests"].items()}
    return STORED.structure_attrs_fromdict(data | {"nests": nests}, Model)


def _rubric_lines(grade: Grade) -> Iterator[tuple[str, str, str]]:
    """Yield the status, the title and the marks of each line of the rubric."""
    for part in grade.parts:
        status = {True: "passed", False: "failed", None: "missing"}[part.met]
        marks = f"{round_score(part.score)}/{round_score(part.max_score)}"
        yield status, part.title, marks if part.max_score else "required"


def _device_notes(grade: Grade) -> list[str]:
    """Return the line that describes the run on a real GPU, if there was one."""
    if not (device := grade.also_ran_on):
        return []
    if not device.ok:
        verb = "cannot run" if device.findings[0].kind == "unsupported" else "fails"
        return [f"It {verb} on {device.ran_on}: {device.findings[0].message}"]
    if not device.seconds:
        return [f"Also right on {device.ran_on}."]
    time = f"{duration(device.seconds)} on {device.timed_on}"
    return [f"Also right on {device.ran_on}, where one call takes {time}."]


def _speed_notes(grade: Grade) -> list[str]:
    """Return the lines that compare the answer's speed with NumPy's, if it was timed."""
    if not (speed := grade.speed):
        return []
    if not (speed.seconds and speed.numpy_seconds):
        return [f"Not timed at {speed.case}, which costs no points. {speed.problem}"]
    return [
        f"Speed: {speed.ratio:.2f}× NumPy's, at {speed.case}. It does not count for points.",
        f"One call takes {duration(speed.seconds)}, and NumPy's {duration(speed.numpy_seconds)}, "
        f"with {plural(speed.threads or 0, 'thread')} and {speed.blas}.",
    ]


STORED.register_unstructure_hook(
    Finding, lambda f: {"kind": f.kind, "message": f.message, "map": STORED.unstructure(f.map)}
)
STORED.register_unstructure_hook(
    Model,
    lambda model: {
        "graphs": STORED.unstructure(model.graphs),
        "nests": {name: STORED.unstructure(nest.rows) for name, nest in model.nests.items()},
    },
)
STORED.register_unstructure_hook(Row, _write_row)
