"""Checks an answer's replies in every case, and adds the results up into a grade.

Each case earns an equal share of the value points. A requirement earns its points only if every
case has the right values and meets it. A student's saved program is untrusted, so only a worker
process ever loads one.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from mlckit.core import limits
from mlckit.core.backend import Backend, Call, resolve
from mlckit.core.jobs import RunRequest
from mlckit.core.report import Report
from mlckit.core.worker import Stopped, Worker
from mlckit.gpu.program import gpu_program
from mlckit.gpu.records import Activity
from mlckit.gpu.simulator.activity import ActivityCounter
from mlckit.gpu.simulator.threads import LaunchShape
from mlckit.grading import Requirement, Work
from mlckit.grading.answers import MadeArrays, MadeProgram, NotAttempted, Reply
from mlckit.grading.cases import MAX_MESSAGE, Question, label_of, report_on
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import DeviceRun, Grade, Part, round_score, unscored
from mlckit.grading.stores import Lowered, read_lowered
from mlckit.ir import program as programs
from mlckit.ir.findings import BLOCK_KINDS, Finding, sort_findings
from mlckit.ir.records import Array, Axis, Nest
from mlckit.models.graph import Model, read_model

_ONLY_HIDDEN = "This bug shows only in a hidden case."
_TRY_OTHER_SIZES = "Try your answer at other sizes: some unequal, some odd, and some of 1."
_AXES_TITLE = "Axes declared correctly"
_NO_AXES = (
    "A loop declares no axis, so it could not be scheduled.\nIt is the loop around:  {}\n"
    'Put that line under with T.sblock("name"):, and index it by an axis for each loop, '
    "such as vi = T.axis.spatial(extent, i)."
)

_ACTIVITY_TIMEOUT_SECONDS = 4 * limits.TIMEOUT_SECONDS  # counting slows the simulator down


@dataclass(frozen=True)
class GradingTargets:
    """The backend that scores an exercise, and the real GPU that also runs it, if any."""

    scored_on: Backend
    device: Backend | None = None
    device_counts: bool = False  # whether a failure on that GPU costs marks

    @classmethod
    def of(cls, source: Source, target: Any) -> "GradingTargets":
        """Choose the backends for an exercise. A GPU exercise is scored on the simulator."""
        asked = resolve("cpu" if target is None else target)
        if not source.spec.gpu:
            return cls(resolve("cpu") if asked.is_gpu else asked)
        best = asked if asked.is_gpu else resolve("gpu")
        named = asked.can_cost_marks and target != "gpu"
        return cls(resolve("sim"), best if best.is_real_gpu else None, named)


def grade(
    questions: Sequence[Question],
    replies: Sequence[Reply],
    targets: GradingTargets,
    worker: Worker,
    timeout: float,
    explains: bool = True,
) -> Grade:
    """Check each reply, and return the grade. With `explains`, also find the causes of bugs."""
    source = questions[0].source
    spec = source.spec
    blanks = [reply for reply in replies if isinstance(reply, NotAttempted)]
    if len(blanks) == len(replies):
        return unscored(source, "missing", blanks[0].why[:MAX_MESSAGE])
    results = [
        _check_case(question, reply, targets, worker, timeout, explains)
        for question, reply in zip(questions, replies, strict=True)
    ]

    rubric = _Rubric(results)
    parts = list(rubric.value_parts(spec.value_points))
    if spec.declaration_points:
        parts.append(rubric.declaration_part(spec.declaration_points))
    if spec.refuses:
        parts.append(rubric.refusal_part(source))
    required = list(rubric.requirement_parts(spec.requirements))
    parts += required
    if any(part.met is False and not part.max_score for part in required):
        parts = [replace(part, score=0) for part in parts]

    score = round_score(sum(part.score for part in parts))
    clean = all(finding.severity == "warning" for finding in rubric.shown)
    return Grade(
        source.id,
        "passed" if clean else "partial" if score else "failed",
        score,
        spec.points,
        targets.scored_on.name,
        sort_findings(rubric.shown),
        tuple(parts),
        also_ran_on=_device_run(results),
        hidden_findings=sort_findings(rubric.hidden),
    )


@dataclass(frozen=True)
class LoweringRequest:
    """The argument of the worker job `read_lowered_form`."""

    saved: str
    func: str
    inputs: Sequence[Array]  # their shapes give the symbolic sizes their values


def structure_of(saved: str, worker: Worker, timeout: float) -> Model | None:
    """Read a saved module's loop nests and graphs in the worker. Return None if that fails."""
    try:
        (model,) = worker.run(read_structure, saved, timeout)
    except Stopped:
        return None
    return model


def read_structure(saved: str) -> Iterator[Model]:
    """Yield the loop nests and graphs of a saved module. This is a worker job."""
    yield read_model(programs.load(saved), with_script=False)


def read_lowered_form(request: LoweringRequest) -> Iterator[Lowered]:
    """Yield one function of a saved module, lowered for the CPU. This is a worker job."""
    module = programs.isolate(programs.load(request.saved), request.func)
    yield read_lowered(module, request.inputs)


def count_activity(request: RunRequest) -> Iterator[Activity]:
    """Yield the activity counts of each launch of a GPU program. This is a worker job."""
    call = Call.of(programs.load(request.saved), request.inputs)
    counters: list[ActivityCounter] = []

    def watcher(number: int, shape: LaunchShape) -> ActivityCounter:
        counters.append(ActivityCounter(shape))
        return counters[-1]

    gpu_program(call.module).simulate(call.given, len(call.given), watcher)
    for counter in counters:
        yield counter.result()


@dataclass
class _CaseResult:
    """The outcome of checking an answer in one case."""

    question: Question
    reply: Reply
    findings: tuple[Finding, ...]  # only the findings that affect the score
    on_device: Report | None
    without_axes: str  # a statement that has no declared axis around it
    complaints: Sequence[str | None] = ()  # for each requirement, where the values are right

    @property
    def errors(self) -> set[str]:
        """The kinds of the findings that are errors."""
        return {finding.kind for finding in self.findings if finding.severity == "error"}

    @property
    def right(self) -> bool:
        """Whether the values are right. A misdeclared axis does not make them wrong."""
        return self.errors <= {*BLOCK_KINDS}


def _check_case(
    question: Question,
    reply: Reply,
    targets: GradingTargets,
    worker: Worker,
    timeout: float,
    explains: bool,
) -> _CaseResult:
    """Check one reply on each target, and test the requirements if its values are right."""
    report = report_on(question, reply, targets.scored_on, worker, timeout, explains=explains)
    findings = report.findings
    on_device = None
    if targets.device and report.ok:
        # The simulator has tested its accesses by now, and a driver cannot work in the sandbox.
        with targets.device.worker() as trusted:
            on_device = report_on(question, reply, targets.device, trusted, timeout, sanitize=False)
        if targets.device_counts:
            findings = sort_findings(findings + on_device.findings)
    result = _CaseResult(question, reply, findings, on_device, report.without_axes)
    if result.right and question.source.spec.requirements:
        result.complaints = _test_requirements(question, reply, report, worker)
    return result


class _Rubric:
    """Makes the lines of a grade, and collects the findings that explain them.

    For a hidden case, a student sees only the kind of bug.
    """

    def __init__(self, results: Sequence[_CaseResult]) -> None:
        """Collect each case's findings, except those of a kind that an earlier case had."""
        self._results = results
        # A line that nothing breaks is met, unless wrong values left it untested.
        self._unbroken = True if all(result.right for result in results) else None
        self.shown: list[Finding] = []
        self.hidden: list[Finding] = []
        seen: set[str] = set()
        for result in _in_feedback_order(results):
            question = result.question
            new = [_with_case_label(question, f) for f in result.findings if f.kind not in seen]
            seen |= {finding.kind for finding in new}
            if question.hidden:
                self.hidden += new
                kinds = (finding.kind for finding in new if finding.severity == "error")
                new = [Finding(kind, _ONLY_HIDDEN, advice=_TRY_OTHER_SIZES) for kind in kinds]
            self.shown += new

    def value_parts(self, points: int) -> Iterator[Part]:
        """Yield the line for the values in each case."""
        share = points / len(self._results)
        for result in self._results:
            question = result.question
            title = f"Right values at {question.label}" if question.label else "Right values"
            title = "Right values in a hidden case" if question.hidden else title
            yield Part(title, result.right, share if result.right else 0.0, share)

    def declaration_part(self, points: int) -> Part:
        """Return the line for declaring axes. Each correct case earns a share of it."""
        results = self._results
        met = self._unbroken
        for result in results:
            if result.errors & {*BLOCK_KINDS} or result.without_axes:
                met = False
            if result.without_axes:
                complaint = _NO_AXES.format(result.without_axes[:MAX_MESSAGE])
                self._complain(result.question, complaint, _AXES_TITLE)
                break
        declared = sum(not (result.errors or result.without_axes) for result in results)
        return Part(_AXES_TITLE, met, points * declared / len(results), points)

    def refusal_part(self, source: Source) -> Part:
        """Return the line for raising ValueError on the arguments in `Spec.refuses`."""
        reply = self._results[0].reply
        refused = reply.refused if isinstance(reply, MadeProgram) else ()
        accepted = [bad for n, bad in enumerate(source.spec.refuses) if not any(refused[n : n + 1])]
        met = None
        if any(result.right for result in self._results):
            met = bool(self._unbroken) and not accepted
            if accepted:
                cause = f"{source.id} should refuse {label_of(accepted[0])}."
                advice = "Raise a ValueError that names the cause."
                self.shown.append(Finding("requirement", cause, advice=advice))
        points = source.spec.refusal_points
        return Part("Refuses what it cannot compute", met, points if met else 0, points)

    def requirement_parts(self, requirements: Sequence[Requirement]) -> Iterator[Part]:
        """Yield the line for each requirement."""
        for position, requirement in enumerate(requirements):
            met = self._unbroken
            for result in self._results:
                if result.right and (complaint := result.complaints[position]):
                    self._complain(result.question, complaint, requirement.title)
                    met = False
                    break
            yield Part(requirement.title, met, requirement.points if met else 0, requirement.points)

    def _complain(self, question: Question, complaint: str, title: str) -> None:
        """Add the message of an unmet requirement, whose line is `title`."""
        finding = Finding.from_text("requirement", complaint)
        if question.hidden:
            self.hidden.append(_with_case_label(question, finding))
            finding = Finding("requirement", f"Not met in a hidden case: {title}.")
        if finding not in self.shown:  # one cause can break several requirements
            self.shown.append(finding)


def _in_feedback_order(results: Sequence[_CaseResult]) -> Sequence[_CaseResult]:
    """Return the cases in the order in which their findings are reported.

    This is normally the author's order. If a wrong value has no known cause, the smallest visible
    case comes first, because the student must trace that value by hand.
    """
    wrong = [finding for v in results for finding in v.findings if finding.kind == "wrong-result"]
    if not wrong or not wrong[0].is_unexplained:
        return results

    def size(result: _CaseResult) -> tuple[bool, int]:
        return result.question.hidden, sum(a.size for a in result.question.test_case.inputs)

    return sorted(results, key=size)


def _device_run(results: Sequence[_CaseResult]) -> DeviceRun | None:
    """Summarise the visible cases' runs on a real GPU, or return None if there were none."""
    reports = [v.on_device for v in results if v.on_device is not None and not v.question.hidden]
    if not reports:
        return None
    errors = next((report.findings for report in reports if not report.ok), ())
    return DeviceRun(reports[0].ran_on, not errors, reports[0].seconds, errors, reports[0].timed_on)


def _with_case_label(question: Question, finding: Finding) -> Finding:
    return replace(finding, case=question.label) if finding.severity == "error" else finding


def _test_requirements(
    question: Question, reply: Reply, report: Report, worker: Worker
) -> list[str | None]:
    """Return the message of each requirement, or None where it is met. The values must be right."""
    spec = question.source.spec
    work = Work(question.case, Nest("main", ()))
    if isinstance(reply, MadeArrays):
        work = replace(
            work, element_reads=reply.element_reads, array_operations=reply.array_operations
        )
    elif isinstance(reply, MadeProgram):
        if not (model := structure_of(reply.saved, worker, limits.TIMEOUT_SECONDS)):
            return ["The program's structure could not be read."] * len(spec.requirements)
        inputs = () if question.request.is_model else question.test_case.inputs

        @cache
        def lower(func: str) -> Lowered:
            with suppress(Stopped):
                job = LoweringRequest(reply.saved, func, inputs)
                (lowered,) = worker.run(read_lowered_form, job, limits.TIMEOUT_SECONDS)
                return lowered
            raise LookupError(f"{func} could not be lowered for the CPU.")

        work = replace(work, launches=report.launches, trace=reply.trace, lower=lower)
        if question.request.is_model:
            work = replace(work, model=model)
        else:
            nest = model.nests["main"]
            # Only the student's process can tell TE from TVMScript, and its reply may be forged.
            has_te_names = any(isinstance(r, Axis) and r.name.startswith("v_") for r in nest.rows)
            work = replace(work, nest=nest, made_by_te=reply.made_by_te and has_te_names)
            if spec.gpu:
                request = RunRequest(reply.saved, resolve("sim"), inputs)
                with suppress(Stopped):
                    counted = worker.run(count_activity, request, _ACTIVITY_TIMEOUT_SECONDS)
                    work = replace(work, activities=tuple(counted))
                if len(work.activities) != len(work.launches):
                    return ["The program's work could not be counted."] * len(spec.requirements)
    return [_run_test(requirement, work) for requirement in spec.requirements]


def _run_test(requirement: Requirement, work: Work) -> str | None:
    """Run a requirement's test. It is unmet if it looks for a block or a loop that is absent."""
    try:
        return requirement.test(work)
    except (LookupError, ValueError, StopIteration):
        return f"Not met: {requirement.title}. The program lacks the blocks or loops it concerns."
