"""An answer's speed beside NumPy. It is measured once the grade is made, and never changes it."""

from dataclasses import replace

from mlckit.backends.base import Backend
from mlckit.backends.guarded import Stage
from mlckit.backends.jobs import supervised
from mlckit.grading.answers import MadeProgram, Reply
from mlckit.grading.cases import Question, report_on
from mlckit.grading.grade import Grade, Speed
from mlckit.measure.versus_numpy import SpeedRequest, beside_numpy
from mlckit.records.findings import Finding
from mlckit.worker.client import Worker
from mlckit.worker.sandbox.rules import Rules


def worth_timing(grade: Grade) -> bool:
    """Whether the values are right in every case. Requirements may still be unmet."""
    kinds = {finding.kind for finding in grade.findings if finding.severity == "error"}
    return grade.status != "missing" and kinds <= {"requirement"}


def measure_speed(
    question: Question, reply: Reply, backend: Backend, sandbox: Rules | None, timeout: float
) -> Speed:
    """Check the answer at its timed size, and then time it in a fresh process."""
    # At this size, neither the sanitizer nor a search for the guilty step would end in time.
    reply = replace(reply, schedule=None) if isinstance(reply, MadeProgram) else reply
    with Worker(sandbox=sandbox) as worker:
        report = report_on(question, reply, backend, worker, timeout, sanitize=False)
    if not (report.ok and isinstance(reply, MadeProgram)):
        return Speed(question.label, problem=report.findings[0].message)
    ufunc = question.source.spec.reference.__name__
    request = SpeedRequest(reply.saved, backend, question.test_case.inputs, ufunc)
    with Worker(sandbox=sandbox) as worker:
        (figures,) = supervised(worker, beside_numpy, request, timeout, Stage("timing the program"))
    if isinstance(figures, Finding):
        return Speed(question.label, problem=figures.cause)
    return Speed(question.label, **vars(figures))
