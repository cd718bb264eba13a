"""Turns the verdicts on an answer's cases into marks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlckit.backends import resolve
from mlckit.backends.base import Backend
from mlckit.checks.causes import BY_HAND
from mlckit.grading.answers import MadeProgram, NotAttempted, Reply
from mlckit.grading.cases import MAX_MESSAGE, Question, label_of, report_on
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import DeviceRun, Grade, Part, Speed, missing, tidy  # noqa: F401 (released under this name too)
from mlckit.grading.requirements import complaints
from mlckit.grading.spec import Spec
from mlckit.records.findings import BLOCK_KINDS, Finding, Report, in_order
from mlckit.worker.client import Worker

_ONLY_HIDDEN = "This fault shows only in a hidden case."
_TRY_OTHER_SIZES = "Try your answer at other sizes: some unequal, some odd, and some of 1."
_AXES_TITLE = "Axes declared correctly"
_NO_AXES = (
    "A loop declares no axis, so it could not be scheduled.\nIt is the loop around:  {}\n"
    'Put that line under with T.sblock("name"):, and index it by an axis for each loop, '
    "such as vi = T.axis.spatial(extent, i)."
)


@dataclass(frozen=True)
class GradingTargets:
    """Where an exercise is scored, and the real GPU that it also runs on, if there is one."""

    scored_on: Backend
    device: Backend | None = None
    device_counts: bool = False  # whether a fault on that GPU costs marks

    @classmethod
    def of(cls, source: Source, target: Any) -> "GradingTargets":
        """Choose the targets. A GPU exercise is scored on the simulator, the same everywhere."""
        asked = resolve("cpu" if target is None else target)
        if not source.spec.gpu:
            return cls(resolve("cpu") if asked.is_gpu else asked)
        best = asked if asked.is_gpu else resolve("gpu")
        named = asked.can_cost_marks and target != "gpu"
        return cls(resolve("sim"), best if best.is_real_gpu else None, named)


@dataclass(frozen=True)
class _Verdict:
    """How an answer did in one case."""

    question: Question
    reply: Reply
    findings: tuple[Finding, ...]  # those that count
    on_device: Report | None
    without_axes: str  # a statement that has no declared axis around it
    complaints: Sequence[str | None] = ()  # for each requirement, where the values are right

    @property
    def errors(self) -> set[str]:
        return {finding.kind for finding in self.findings if finding.severity == "error"}

    @property
    def right(self) -> bool:
        """Whether the values are right. A misdeclared axis does not make them wrong."""
        return self.errors <= {*BLOCK_KINDS}


def grade(
    questions: Sequence[Question],
    replies: Sequence[Reply],
    targets: GradingTargets,
    worker: Worker,
    timeout: float,
    explains: bool = True,
) -> Grade:
    """Check each reply, and add up the marks. `explains` also looks for the cause of a bug."""
    source, spec = questions[0].source, questions[0].source.spec
    blanks = [reply for reply in replies if isinstance(reply, NotAttempted)]
    if len(blanks) == len(replies):
        return missing(source, blanks[0].why[:MAX_MESSAGE])
    verdicts = [
        _verdict(question, reply, targets, worker, timeout, explains)
        for question, reply in zip(questions, replies, strict=True)
    ]

    feedback = _Feedback()
    for verdict in _in_teaching_order(verdicts):
        feedback.add_new_kinds(verdict.question, verdict.findings)
    parts = [_value_part(spec, verdict, len(verdicts)) for verdict in verdicts]
    if spec.declaration_points:
        parts.append(_declaration_part(spec, verdicts, feedback))
    if spec.refuses:
        parts.append(_refusal_part(source, verdicts, feedback))
    required = [
        _requirement_part(spec, n, verdicts, feedback) for n in range(len(spec.requirements))
    ]
    parts += required
    if any(part.met is False and not part.max_score for part in required):
        parts = [replace(part, score=0) for part in parts]

    score = tidy(sum(part.score for part in parts))
    clean = all(finding.severity == "warning" for finding in feedback.shown)
    return Grade(
        source.id,
        "passed" if clean else "partial" if score else "failed",
        score,
        spec.points,
        targets.scored_on.name,
        in_order(feedback.shown),
        tuple(parts),
        also_ran_on=_device_run(verdicts),
        hidden_findings=in_order(feedback.hidden),
    )


def _verdict(
    question: Question,
    reply: Reply,
    targets: GradingTargets,
    worker: Worker,
    timeout: float,
    explains: bool,
) -> _Verdict:
    report = report_on(question, reply, targets.scored_on, worker, timeout, explains=explains)
    findings, on_device = report.findings, None
    if targets.device and report.ok:
        # The simulator has tested its accesses by now, and a driver cannot work in the sandbox.
        with targets.device.worker() as trusted:
            on_device = report_on(question, reply, targets.device, trusted, timeout, sanitize=False)
        if targets.device_counts:
            findings = in_order(findings + on_device.findings)
    verdict = _Verdict(question, reply, findings, on_device, report.without_axes)
    if verdict.right and question.source.spec.requirements:
        return replace(verdict, complaints=list(complaints(question, reply, report, worker)))
    return verdict


class _Feedback:
    """The findings to give. Of a hidden case a student learns only the kind of fault."""

    def __init__(self) -> None:
        self.shown: list[Finding] = []
        self.hidden: list[Finding] = []
        self._kinds: set[str] = set()

    def add_new_kinds(self, question: Question, found: Sequence[Finding]) -> None:
        new = [_in_case(question, finding) for finding in found if finding.kind not in self._kinds]
        self._kinds |= {finding.kind for finding in new}
        if question.hidden:
            self.hidden += new
            kinds = (finding.kind for finding in new if finding.severity == "error")
            new = [Finding(kind, _ONLY_HIDDEN, advice=_TRY_OTHER_SIZES) for kind in kinds]
        self.shown += new

    def add_complaint(self, question: Question, complaint: str, title: str) -> None:
        finding = Finding.from_text("requirement", complaint)
        if question.hidden:
            self.hidden.append(_in_case(question, finding))
            finding = Finding("requirement", f"Not met in a hidden case: {title}.")
        if finding not in self.shown:  # one cause can break several requirements
            self.shown.append(finding)


def _in_teaching_order(verdicts: Sequence[_Verdict]) -> Sequence[_Verdict]:
    """The cases as listed; but a value that must be worked out by hand comes from the smallest."""
    wrong = [finding for v in verdicts for finding in v.findings if finding.kind == "wrong-result"]
    if not wrong or wrong[0].advice != BY_HAND:
        return verdicts

    def size(verdict: _Verdict) -> tuple[bool, int]:
        return verdict.question.hidden, sum(a.size for a in verdict.question.test_case.inputs)

    return sorted(verdicts, key=size)


def _value_part(spec: Spec, verdict: _Verdict, cases: int) -> Part:
    question, share = verdict.question, spec.value_points / cases
    title = f"Right values at {question.label}" if question.label else "Right values"
    title = "Right values in a hidden case" if question.hidden else title
    return Part(title, verdict.right, share if verdict.right else 0.0, share)


def _declaration_part(spec: Spec, verdicts: Sequence[_Verdict], feedback: _Feedback) -> Part:
    bare = [verdict for verdict in verdicts if verdict.without_axes]
    for verdict in bare[:1]:
        complaint = _NO_AXES.format(verdict.without_axes[:MAX_MESSAGE])
        feedback.add_complaint(verdict.question, complaint, _AXES_TITLE)
    misdeclared = bool(bare) or any(verdict.errors & {*BLOCK_KINDS} for verdict in verdicts)
    declared = sum(not (verdict.errors or verdict.without_axes) for verdict in verdicts)
    score, met = spec.declaration_points * declared / len(verdicts), _met(misdeclared, verdicts)
    return Part(_AXES_TITLE, met, score, spec.declaration_points)


def _refusal_part(source: Source, verdicts: Sequence[_Verdict], feedback: _Feedback) -> Part:
    spec, reply = source.spec, verdicts[0].reply
    refused = reply.refused if isinstance(reply, MadeProgram) else ()
    accepted = [bad for n, bad in enumerate(spec.refuses) if not any(refused[n : n + 1])]
    met = None
    if any(verdict.right for verdict in verdicts):
        met = not accepted and all(verdict.right for verdict in verdicts)
        if accepted:
            cause = f"{source.id} should refuse {label_of(accepted[0])}."
            advice = "Raise a ValueError that names the cause."
            feedback.shown.append(Finding("requirement", cause, advice=advice))
    points = spec.refusal_points
    return Part("Refuses what it cannot compute", met, points if met else 0, points)


def _requirement_part(
    spec: Spec, position: int, verdicts: Sequence[_Verdict], feedback: _Feedback
) -> Part:
    requirement = spec.requirements[position]
    unmet = [(v.question, text) for v in verdicts if v.right and (text := v.complaints[position])]
    if unmet:
        feedback.add_complaint(*unmet[0], requirement.title)
    met = _met(bool(unmet), verdicts)
    return Part(requirement.title, met, requirement.points if met else 0, requirement.points)


def _met(broken: bool, verdicts: Sequence[_Verdict]) -> bool | None:
    """False if a rule was broken, True if every case was right, and otherwise None: not known."""
    return False if broken else all(verdict.right for verdict in verdicts) or None


def _device_run(verdicts: Sequence[_Verdict]) -> DeviceRun | None:
    reports = [v.on_device for v in verdicts if v.on_device is not None and not v.question.hidden]
    if not reports:
        return None
    errors = next((report.findings for report in reports if not report.ok), ())
    return DeviceRun(reports[0].ran_on, not errors, reports[0].seconds, errors, reports[0].timed_on)


def _in_case(question: Question, finding: Finding) -> Finding:
    return replace(finding, case=question.label) if finding.severity == "error" else finding
