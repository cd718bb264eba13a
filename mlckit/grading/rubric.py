"""Turns the verdicts on an answer's cases into marks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from mlckit.display import Displayed
from mlckit.grading.answers import Reply
from mlckit.grading.cases import MAX_MESSAGE, Question, report_on
from mlckit.grading.catalogue import Source
from mlckit.grading.requirements import complaints
from mlckit.report import BLOCK_KINDS, Finding, Report, in_order
from mlckit.runtime import worker
from mlckit.runtime.targets import Target, resolve

Status = Literal["passed", "partial", "failed", "missing"]

_ONLY_HIDDEN = (
    "This fault shows only in a hidden case.\n"
    "Try your answer at other sizes: some unequal, some odd, and some of 1."
)


@dataclass(frozen=True)
class Part:
    """One line of the rubric."""

    title: str
    met: bool | None  # None: not looked at, because something that it needs failed
    score: float
    max_score: float


@dataclass(frozen=True)
class Venue:
    """Where an exercise is scored, and the real GPU that it also runs on, if there is one."""

    scored_on: Target
    device: Target | None = None
    device_counts: bool = False

    @classmethod
    def of(cls, source: Source, target: Any) -> "Venue":
        """A GPU exercise is scored on the simulator, so that its score is the same everywhere."""
        asked = resolve("cpu" if target is None else target)
        if not source.spec.gpu:
            return cls(asked if asked.ran_on == "cpu" else resolve("cpu"))
        best = resolve("sim" if target == "sim" else "gpu")
        insisted = asked.ran_on == "cuda" and target != "gpu"
        return cls(resolve("sim"), best if best.ran_on == "cuda" else None, insisted)


@dataclass(frozen=True)
class DeviceRun:
    ran_on: str
    ok: bool
    seconds: float | None  # for one call, in the first case that ran
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Speed:
    case: str
    ratio: float | None = None  # our speed over NumPy's; None where there is a `problem`
    seconds: float | None = None
    numpy_seconds: float | None = None
    threads: int | None = None
    blas: str | None = None
    problem: str | None = None


@dataclass(frozen=True, repr=False)
class Grade(Displayed):
    id: str
    status: Status
    score: float
    max_score: int
    ran_on: str
    findings: tuple[Finding, ...] = ()
    parts: tuple[Part, ...] = ()
    message: str = ""  # why an answer is missing
    also_ran_on: DeviceRun | None = None
    hidden_findings: tuple[Finding, ...] = ()  # for the instructor alone
    speed: Speed | None = None

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Grade":
        """The reverse of `dataclasses.asdict`."""

        def findings(rows: list[dict[str, Any]]) -> tuple[Finding, ...]:
            return tuple(map(Finding.from_dict, rows))

        device = data["also_ran_on"]
        return replace(
            cls(**data),
            findings=findings(data["findings"]),
            hidden_findings=findings(data["hidden_findings"]),
            parts=tuple(Part(**part) for part in data["parts"]),
            also_ran_on=device and DeviceRun(**device | {"findings": findings(device["findings"])}),
            speed=Speed(**data["speed"]) if data.get("speed") else None,
        )

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok


def missing(source: Source, message: str) -> Grade:
    ran_on = "sim" if source.spec.gpu else "cpu"
    return Grade(source.id, "missing", 0, source.spec.points, ran_on, message=message)


def tidy(score: float) -> float:
    """To two places, and a whole number where it is one."""
    return round(score) if round(score, 2) == round(score) else round(score, 2)


@worker.one_process()
def grade(
    questions: Sequence[Question], replies: Sequence[Reply], venue: Venue, timeout: float
) -> Grade:
    source, spec, count = questions[0].source, questions[0].source.spec, len(questions)
    if all("blank" in reply for reply in replies):
        return missing(source, str(replies[0]["blank"])[:MAX_MESSAGE])

    pairs = list(zip(questions, replies, strict=True))
    reports = [report_on(question, reply, venue.scored_on, timeout) for question, reply in pairs]
    on_device = {
        n: report_on(*pairs[n], venue.device, timeout)
        for n, report in enumerate(reports)
        if venue.device and report.ok
    }

    parts, told = [], _Findings()
    right = declared = 0
    for n, question in enumerate(questions):
        found = reports[n].findings
        if venue.device_counts and n in on_device:
            found = in_order(found + on_device[n].findings)
        errors = {finding.kind for finding in found if finding.severity == "error"}
        values_right = errors <= {*BLOCK_KINDS}
        right, declared = right + values_right, declared + (not errors)
        share = spec.value_points / count
        parts.append(Part(_title(question), values_right, share * values_right, share))
        told.add_new_kinds(question, found)

    if spec.declaration_points:
        met = False if told.kinds & {*BLOCK_KINDS} else right == count or None
        score = spec.declaration_points * declared / count
        parts.append(Part("Axes declared correctly", met, score, spec.declaration_points))

    if spec.refuses:
        said = replies[0].get("refused")
        accepted = [
            bad
            for n, bad in enumerate(spec.refuses)
            if not isinstance(said, list) or said[n : n + 1] != [True]
        ]
        met = right == count and not accepted if right else None
        parts.append(
            Part(
                "Refuses what it cannot compute",
                met,
                spec.refusal_points * bool(met),
                spec.refusal_points,
            )
        )
        if accepted and right:
            sizes = ", ".join(f"{name}={value}" for name, value in accepted[0].items())
            told.shown.append(
                Finding(
                    "requirement",
                    f"{source.id} should refuse {sizes}.\nRaise a ValueError that names the cause.",
                )
            )

    verdicts = [
        (question, list(complaints(question, reply, report)))
        for (question, reply), report, part in zip(pairs, reports, parts, strict=False)
        if spec.requirements and part.met
    ]
    earns = True
    for position, requirement in enumerate(spec.requirements):
        unmet = [(question, text) for question, texts in verdicts if (text := texts[position])]
        met = False if unmet else right == count or None
        parts.append(
            Part(requirement.title, met, requirement.points * bool(met), requirement.points)
        )
        if unmet:
            told.add_complaint(*unmet[0], requirement.title)
            earns = earns and requirement.points > 0

    parts = [replace(part, score=part.score * earns) for part in parts]
    score = tidy(sum(part.score for part in parts))
    clean = all(finding.severity == "warning" for finding in told.shown)
    return Grade(
        source.id,
        "passed" if clean else "partial" if score else "failed",
        score,
        spec.points,
        venue.scored_on.ran_on,
        in_order(told.shown),
        tuple(parts),
        also_ran_on=_device_run([r for n, r in on_device.items() if not questions[n].hidden]),
        hidden_findings=in_order(told.hidden),
    )


class _Findings:
    """Of a hidden case a student learns only the kind of fault: any text could give its shapes."""

    def __init__(self) -> None:
        self.shown: list[Finding] = []
        self.hidden: list[Finding] = []
        self.kinds: set[str] = set()

    def add_new_kinds(self, question: Question, found: Sequence[Finding]) -> None:
        new = [_at(question, finding) for finding in found if finding.kind not in self.kinds]
        self.kinds |= {finding.kind for finding in new}
        if question.hidden:
            self.hidden += new
            new = [Finding(f.kind, _ONLY_HIDDEN) for f in new if f.severity == "error"]
        self.shown += new

    def add_complaint(self, question: Question, complaint: str, title: str) -> None:
        if question.hidden:
            self.hidden.append(_at(question, Finding("requirement", complaint)))
            complaint = f"Not met in a hidden case: {title}."
        self.shown.append(Finding("requirement", complaint))


def _title(question: Question) -> str:
    if question.hidden:
        return "Right values in a hidden case"
    return f"Right values at {question.label}" if question.label else "Right values"


def _device_run(reports: list[Report]) -> DeviceRun | None:
    if not reports:
        return None
    errors = next((report.findings for report in reports if not report.ok), ())
    return DeviceRun(reports[0].ran_on, not errors, reports[0].seconds, errors)


def _at(question: Question, finding: Finding) -> Finding:
    if not question.label or finding.severity == "warning":
        return finding
    return replace(finding, message=f"{finding.message}\n(With {question.label}.)")
