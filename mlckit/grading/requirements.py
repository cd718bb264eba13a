"""Tests an answer against its exercise's requirements."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from mlckit.backends import limits
from mlckit.checks.activity import activity_of
from mlckit.checks.structure import LoweringRequest, lowered_form, structure_of
from mlckit.grading.answers import MadeArrays, MadeProgram, Reply
from mlckit.grading.cases import Question
from mlckit.grading.spec import Work
from mlckit.records.findings import Report
from mlckit.records.nest import Axis, Nest
from mlckit.records.stores import Lowered
from mlckit.worker.client import Worker


def complaints(
    question: Question, reply: Reply, report: Report, worker: Worker
) -> Iterator[str | None]:
    """For each requirement, None or what is missing. The answer's values must be right."""
    spec, work = question.source.spec, Work(question.case, Nest("main", ()))
    if isinstance(reply, MadeArrays):
        operations = reply.array_operations
        work = replace(work, element_reads=reply.element_reads, array_operations=operations)
    elif isinstance(reply, MadeProgram):
        if not (model := structure_of(reply.saved, worker, limits.TIMEOUT_SECONDS)):
            yield from ["The program's structure could not be read."] * len(spec.requirements)
            return

        @cache
        def lower(func: str) -> Lowered:
            inputs = () if question.request.is_model else question.test_case.inputs
            request = LoweringRequest(reply.saved, func, inputs)
            return lowered_form(request, worker, limits.TIMEOUT_SECONDS)

        work = replace(work, launches=report.launches, trace=reply.trace, lower=lower)
        if question.request.is_model:
            work = replace(work, model=model)
        else:
            nest = model.nests["main"]
            # Only the student's process sees source lines, so its word must fit TE's axis names.
            named_so = any(isinstance(r, Axis) and r.name.startswith("v_") for r in nest.rows)
            work = replace(work, nest=nest, made_by_te=reply.made_by_te and named_so)
            if spec.gpu:
                activities = activity_of(reply.saved, question.test_case.inputs, worker)
                if len(activities) != len(work.launches):
                    yield from ["The program's work could not be counted."] * len(spec.requirements)
                    return
                work = replace(work, activities=activities)
    for requirement in spec.requirements:
        try:
            yield requirement.test(work)
        except (LookupError, ValueError, StopIteration):
            # The test looked for a block or a loop that this answer does not have.
            cause = "The program lacks the blocks or loops it concerns."
            yield f"Not met: {requirement.title}. {cause}"
