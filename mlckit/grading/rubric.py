"""Turns the verdicts on an answer's cases into marks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mlckit.display import Displayed
from mlckit.grading.answers import Reply
from mlckit.grading.cases import Question, complaints, findings_for
from mlckit.grading.catalogue import Source
from mlckit.report import BLOCK_KINDS, Finding, in_order
from mlckit.runtime.targets import Target

Status = Literal["passed", "partial", "failed", "missing"]


@dataclass(frozen=True)
class Part:
    """One line of the rubric."""

    title: str
    met: bool | None  # None: not looked at, because something that it needs failed
    score: float
    max_score: float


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

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.ok


def missing(source: Source, target: Target, message: str) -> Grade:
    return Grade(source.id, "missing", 0, source.spec.points, target.ran_on, message=message)


def tidy(score: float) -> float:
    """To two places, and a whole number where it is one."""
    return round(score) if round(score, 2) == round(score) else round(score, 2)


def grade(
    questions: Sequence[Question], replies: Sequence[Reply], target: Target, timeout: float
) -> Grade:
    source, spec, count = questions[0].source, questions[0].source.spec, len(questions)
    if all("blank" in reply for reply in replies):
        return missing(source, target, str(replies[0]["blank"]))

    parts, first_of_kind = [], dict[str, list[Finding]]()
    right = declared = 0
    for question, reply in zip(questions, replies, strict=True):
        if "blank" in reply:
            found = [Finding("error", str(reply["blank"]))]
        else:
            found = findings_for(question, reply, target, timeout)
        errors = {finding.kind for finding in found if finding.severity == "error"}
        values_right = errors <= {*BLOCK_KINDS}
        right, declared = right + values_right, declared + (not errors)
        title = f"Right values at {question.label}" if question.label else "Right values"
        share = spec.value_points / count
        parts.append(Part(title, values_right, share * values_right, share))
        for kind in {finding.kind for finding in found} - first_of_kind.keys():
            first_of_kind[kind] = [_at(question, f) for f in found if f.kind == kind]

    findings = [finding for group in first_of_kind.values() for finding in group]
    if spec.declaration_points:
        met = False if first_of_kind.keys() & {*BLOCK_KINDS} else right == count or None
        score = spec.declaration_points * declared / count
        parts.append(Part("Axes declared correctly", met, score, spec.declaration_points))

    verdicts = [
        complaints(question, reply)
        for question, reply, part in zip(questions, replies, parts, strict=False)
        if spec.requirements and part.met
    ]
    earns = True
    for position, requirement in enumerate(spec.requirements):
        complaint = next((verdict[position] for verdict in verdicts if verdict[position]), None)
        met = False if complaint else right == count or None
        parts.append(
            Part(requirement.title, met, requirement.points * bool(met), requirement.points)
        )
        if complaint:
            findings.append(Finding("requirement", complaint))
            earns = earns and requirement.points > 0

    parts = [replace(part, score=part.score * earns) for part in parts]
    score = tidy(sum(part.score for part in parts))
    clean = all(finding.severity == "warning" for finding in findings)
    status: Status = "passed" if clean else "partial" if score else "failed"
    return Grade(
        source.id, status, score, spec.points, target.ran_on, in_order(findings), tuple(parts)
    )


def _at(question: Question, finding: Finding) -> Finding:
    if not question.label or finding.severity == "warning":
        return finding
    return replace(finding, message=f"{finding.message}\n(With {question.label}.)")
