"""Tests an answer against its exercise's requirements."""

from collections.abc import Iterator

from mlckit.checks import limits
from mlckit.checks.structure import as_model, structure_of
from mlckit.grading.answers import Reply
from mlckit.grading.cases import Question
from mlckit.grading.spec import Work
from mlckit.ir.records import Axis, Nest
from mlckit.report import Report


def complaints(question: Question, reply: Reply, report: Report) -> Iterator[str | None]:
    """For each requirement, None or what is missing."""
    spec, reads = question.source.spec, reply.get("element_reads")
    nest, model = Nest("main", ()), None
    if spec.kind != "numpy":
        if not (read := structure_of(reply["module"], limits.TIMEOUT_SECONDS)):
            yield from ["The program's structure could not be read."] * len(spec.requirements)
            return
        found = as_model(read)
        nest, model = (nest, found) if question.request["model"] else (found.nests["main"], None)
    # Only the student's process sees source lines. So its word must also fit how TE names axes.
    axes = (row.name for row in nest.rows if isinstance(row, Axis))
    by_te = reply.get("te") is True and any(name.startswith("v_") for name in axes)
    trace = tuple(map(str, reply["trace"])) if isinstance(reply.get("trace"), list) else ()
    reads = reads if type(reads) is int else 0
    work = Work(question.case, nest, by_te, reads, report.launches, model, trace)
    for requirement in spec.requirements:
        try:
            yield requirement.test(work)
        except (LookupError, ValueError, StopIteration):
            # The test looked for a block or a loop that this answer does not have.
            yield (
                f"Not met: {requirement.title}. The program lacks the blocks or loops it concerns."
            )
