"""Prepares each case of an exercise, and checks the answer's reply to it.

The expected values stay on this side, and are never sent to the student's process. A reply may be
forged, so nothing in it is trusted until it has been checked.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mlckit.core.arrays import holds_poison, poisoned, unwritten_output
from mlckit.core.backend import Backend
from mlckit.core.checker import Checker
from mlckit.core.comparison import Outputs, TestCase, Tolerance
from mlckit.core.guard import Stage
from mlckit.core.inputs import random_array, random_inputs, reference_arity
from mlckit.core.jobs import supervised
from mlckit.core.report import Report
from mlckit.core.wire import Rules
from mlckit.core.worker import Worker
from mlckit.explanations.causes import explain_mismatch
from mlckit.explanations.guilty_step import blame_saved_schedule
from mlckit.grading import Case, Network
from mlckit.grading.answers import MadeArrays, MadeProgram, NotAttempted, Reply, Request
from mlckit.grading.catalogue import Source
from mlckit.grading.grade import Grade, Speed
from mlckit.grading.restrictions import require_enforceable
from mlckit.ir import program as programs
from mlckit.ir.findings import Finding, sort_findings
from mlckit.ir.program import is_model, pick_entry
from mlckit.ir.records import Param, count_inputs, describe
from mlckit.ir.signature import parameters
from mlckit.measure.bench import SpeedRequest, time_against_numpy
from mlckit.text import PARSE_LOCK, numbered

MAX_MESSAGE = 2000  # characters

_REPLY_FINDING_KINDS = ("signature", "error", "crash", "timeout", "too-large")
_UNREADABLE = Finding("error", "The answer handed back something that the grader cannot read.")


@dataclass(frozen=True)
class Question:
    """One case of an exercise: the request for the answer, and the test for its reply."""

    source: Source
    case: Case
    test_case: TestCase
    request: Request
    hidden: bool

    @property
    def label(self) -> str:
        return label_of(self.case)


def label_of(case: Case) -> str:
    """Format a case's values, such as "m=4, n=8"."""
    return ", ".join(f"{name}={value}" for name, value in case.items())


def questions(source: Source, seed: int) -> list[Question]:
    """Return a question for each case of an exercise, with the hidden cases last."""
    cases = [*source.spec.cases, *source.hidden_cases]
    shown = len(source.spec.cases)
    return [question_for(source, case, seed + n, n >= shown) for n, case in enumerate(cases)]


def timed_question(source: Source) -> Question:
    """Return the question for the case in which a correct answer is timed."""
    assert source.spec.timed is not None
    return question_for(source, source.spec.timed)


def question_for(source: Source, case: Case, seed: int = 0, hidden: bool = False) -> Question:
    """Build the question for one case, drawing its random inputs from `seed`."""
    spec = source.spec
    request = Request(source.id, spec.kind, source.starter_fingerprint, spec.model, spec.forbidden)
    for name in spec.forbids:
        require_enforceable(name)  # the author's error must not cost a student marks
    with PARSE_LOCK:  # TVMScript parses Python source too
        start = spec.start(**case) if spec.start else None
    rng = np.random.default_rng(seed)
    reference = _bind_keywords(spec.reference, case=case)
    listed = list(_bind_keywords(spec.inputs, rng=rng)(**case)) if spec.inputs else []
    if isinstance(start, Network):
        inputs = [random_array(start.input_shape, spec.dtype, rng)]
        request = replace(request, network=start, is_model=True)
    elif start is not None:
        module, _ = pick_entry(start, None)
        arity = None if is_model(module) else reference_arity(reference)
        inputs = random_inputs(module, arity or count_inputs(parameters(module)), seed)
        model = spec.model or is_model(module)
        request = replace(request, start=programs.save(module), is_model=model)
    else:
        inputs = [a if _is_array(a) else random_array(a, spec.dtype, rng) for a in listed]
    if own := {n: np.asarray(array) for n, array in enumerate(listed) if _is_array(array)}:
        test_case = TestCase.given(reference, [own.get(n, a) for n, a in enumerate(inputs)])
    else:
        test_case = TestCase.drawn(reference, inputs, seed)
    test_case = replace(test_case, tolerance=Tolerance.of(spec.rtol, spec.atol))
    if spec.kind == "numpy":
        blanks = [poisoned(Param("", a.shape, a.dtype.name)) for a in test_case.expected]
        request = replace(request, inputs=test_case.inputs, outputs=blanks)
    elif spec.kind == "program":
        refuses = [list(bad.values()) for bad in spec.refuses if case is spec.cases[0]]
        request = replace(request, arguments=list(case.values()), refuses=refuses)
    return Question(source, case, test_case, request, hidden)


def report_on(
    question: Question,
    reply: Reply,
    backend: Backend,
    worker: Worker,
    timeout: float,
    sanitize: bool = True,
    explains: bool = True,
) -> Report:
    """Check a reply against its question. The reply has the right types, but may be forged.

    With `explains`, a failure is also traced to its cause and to the schedule step that introduced
    it.
    """
    spec = question.source.spec
    finding = _UNREADABLE
    match reply:
        case MadeProgram() if spec.kind != "numpy":
            checker = Checker(
                question.test_case,
                backend,
                worker,
                sanitize,
                timeout,
                is_model=question.request.is_model,
                same_dtypes=True,
                may_call=list(spec.allows),
                explains=explains,
            )
            report = _benign_races_as_errors(checker.report(reply.saved))
            if explains and reply.schedule:
                return blame_saved_schedule(checker, report, reply.schedule)[0]
            return report
        case MadeArrays() if spec.kind == "numpy":
            with suppress(TypeError, ValueError, OverflowError):
                return Report(tuple(_check_arrays(question.test_case, reply)), backend.name)
        case NotAttempted():
            finding = Finding.from_text("error", reply.why[:MAX_MESSAGE])
        case Finding() if reply.kind in _REPLY_FINDING_KINDS:
            finding = replace(reply, map=None)
            if len(reply.message) > MAX_MESSAGE:
                finding = Finding.from_text(reply.kind, reply.message[:MAX_MESSAGE])
    return Report((finding,), backend.name)


def has_right_values(grade: Grade) -> bool:
    """Return whether an answer's values are right in every case, whatever its requirements."""
    kinds = {finding.kind for finding in grade.findings if finding.severity == "error"}
    return grade.status != "missing" and kinds <= {"requirement"}


def measure_speed(
    question: Question, reply: Reply, backend: Backend, sandbox: Rules | None, timeout: float
) -> Speed:
    """Check an answer at its timed size, and then time it against NumPy in a fresh process.

    The speed is measured after the grade is decided, and never changes the score.
    """
    # At this size, neither the sanitizer nor a search for the guilty step would end in time.
    reply = replace(reply, schedule=None) if isinstance(reply, MadeProgram) else reply
    with Worker(sandbox=sandbox) as worker:
        report = report_on(question, reply, backend, worker, timeout, sanitize=False)
    if not (report.ok and isinstance(reply, MadeProgram)):
        return Speed(question.label, problem=report.findings[0].message)
    ufunc = question.source.spec.reference.__name__
    request = SpeedRequest(reply.saved, backend, question.test_case.inputs, ufunc)
    with Worker(sandbox=sandbox) as worker:
        (figures,) = supervised(
            worker, time_against_numpy, request, timeout, Stage("timing the program")
        )
    if isinstance(figures, Finding):
        return Speed(question.label, problem=figures.cause)
    return Speed(question.label, **vars(figures))


def _bind_keywords(function: Any, **extras: Any) -> Any:
    """Bind each of `extras` that the function declares as a keyword-only parameter."""
    asked = inspect.getfullargspec(function).kwonlyargs if inspect.isfunction(function) else []
    taken = {name: value for name, value in extras.items() if name in asked}
    return partial(function, **taken) if taken else function


def _is_array(entry: object) -> bool:
    return isinstance(entry, np.ndarray | np.generic)


def _benign_races_as_errors(report: Report) -> Report:
    """Turn benign races into errors, because an exercise requires one writer for each element."""
    advice = "In an exercise, each element of an output must be stored by only one thread."
    findings = (
        replace(finding, kind="race", advice=advice) if finding.kind == "benign-race" else finding
        for finding in report.findings
    )
    return replace(report, findings=sort_findings(findings))


def _check_arrays(case: TestCase, made: MadeArrays) -> Iterator[Finding]:
    """Yield the findings on a NumPy answer's results, and on any change to its inputs."""
    if [array.shape for array in made.outputs] != [array.shape for array in case.expected]:
        got = ", ".join(describe(a.dtype, a.shape) for a in made.outputs)
        wanted = ", ".join(describe(a.dtype, a.shape) for a in case.expected)
        yield Finding("signature", f"The result is {got}, but should be {wanted}.")
        return
    for position, (before, after) in enumerate(zip(case.inputs, made.inputs, strict=True), 1):
        if not np.array_equal(before, after):
            yield Finding("input-modified", f"The function changes its argument number {position}.")
    pairs = zip(made.outputs, case.expected, strict=True)
    outputs = [array.astype(expected.dtype) for array, expected in pairs]
    names = numbered("out", len(outputs))
    for name, array in zip(names, outputs, strict=True):
        # Any one-byte value could be a real result, so there the comparison has to decide.
        if array.itemsize == 1 or not (missing := holds_poison(array)).any():
            continue
        finding = unwritten_output(name, missing)
        # A NaN keeps its signature through arithmetic, so `+=` on the poison looks the same.
        advice = "If you add to it with +=, set it to 0 first: it does not start as zeros."
        yield replace(finding, advice=f"{finding.advice}\n{advice}")
        return
    length = max(a.size for a in case.inputs)
    dtypes = [a.dtype.name for a in case.inputs]
    results = Outputs(names, outputs, length, dtypes)
    if refusal := case.nothing_to_compare(names):
        yield refusal
    else:
        yield from (
            explain_mismatch(case, mismatch, results) for mismatch in case.mismatches(results)
        )
