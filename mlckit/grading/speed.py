"""An answer's speed beside NumPy. It is measured once the grade is made, and never changes it."""

from dataclasses import asdict, replace

from mlckit.checks.speed import beside_numpy
from mlckit.grading.answers import Reply
from mlckit.grading.cases import Question, report_on
from mlckit.grading.rubric import Grade, Speed
from mlckit.runtime import worker
from mlckit.runtime.targets import Target


def worth_timing(grade: Grade) -> bool:
    """Whether the values are right in every case. Requirements may still be unmet."""
    kinds = {finding.kind for finding in grade.findings if finding.severity == "error"}
    return grade.status != "missing" and kinds <= {"requirement"}


def with_speed(
    grade: Grade, question: Question, reply: Reply, target: Target, timeout: float
) -> Grade:
    untimed = Speed(question.label)
    # At this size, neither the sanitizer nor a search for the guilty step would end in time.
    report = report_on(question, reply | {"steps": []}, target, timeout, sanitize=False)
    if not report.ok:
        return replace(grade, speed=replace(untimed, problem=report.findings[0].message))
    worker.retire()
    try:
        (figures,) = worker.stream(
            beside_numpy,
            timeout,
            saved=str(reply["module"]),
            inputs=question.trial.inputs,
            ufunc=question.source.spec.reference.__name__,
            target=asdict(target),
        )
    except worker.TimedOut:
        figures = {"problem": f"The timing was stopped after {timeout:g} s."}
    except (worker.Crashed, worker.JobFailed) as error:
        figures = {"problem": f"The timing failed ({str(error).strip().splitlines()[-1][:200]})."}
    worker.retire()
    return replace(grade, speed=replace(untimed, **figures))
