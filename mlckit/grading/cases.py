"""The grader's side of one case: the request to send, and the verdict on the reply."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlckit.checks import limits
from mlckit.checks.check import random_inputs
from mlckit.checks.evidence import unwritten_output
from mlckit.checks.judge import Judge, SavedStep
from mlckit.checks.trial import Trial, count_inputs, random_array
from mlckit.grading.answers import Reply, Request
from mlckit.grading.catalogue import Source
from mlckit.grading.spec import Case, Work
from mlckit.ir import program as programs
from mlckit.ir.nest import read_nest
from mlckit.ir.program import Array, Param, describe
from mlckit.ir.records import Nest
from mlckit.launches import Launch
from mlckit.report import Finding, Report
from mlckit.runtime import native, worker
from mlckit.runtime.targets import Target

_UNREADABLE = Finding("error", "The answer handed back something that the grader cannot read.")


@dataclass(frozen=True)
class Question:
    source: Source
    case: Case
    trial: Trial
    request: Request

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.case.items())


def questions(source: Source, seed: int) -> list[Question]:
    return [_question(source, case, seed + n) for n, case in enumerate(source.spec.cases)]


def _question(source: Source, case: Case, seed: int) -> Question:
    spec = source.spec
    request: Request = {"id": source.id, "kind": spec.kind, "starter": source.starter_fingerprint}
    if spec.start is not None:
        module = programs.isolate(*programs.pick_function(spec.start(**case), None))
        count = count_inputs(spec.reference) or programs.count_inputs(programs.parameters(module))
        inputs = random_inputs(module, count, seed)
        request["start"] = programs.save(module)
    else:
        assert spec.inputs is not None
        rng = np.random.default_rng(seed)
        inputs = [random_array(shape, spec.dtype, rng) for shape in spec.inputs(**case)]
    trial = Trial.drawn(spec.reference, inputs)
    if spec.kind == "numpy":
        blanks = [native.poisoned(Param("", a.shape, a.dtype.name)) for a in trial.expected]
        request |= {"inputs": trial.inputs, "outputs": blanks}
    elif spec.kind == "program":
        request["arguments"] = list(case.values())
    return Question(source, case, trial, request)


def report_on(question: Question, reply: Reply, target: Target, timeout: float) -> Report:
    """The reply comes from a student's process, so nothing about its form can be assumed."""
    try:
        if "blank" in reply:
            return Report((Finding("error", str(reply["blank"])),), target.ran_on)
        if "failure" in reply:
            finding = Finding(reply["failure"]["kind"], str(reply["failure"]["message"]))
            return Report((finding if finding.kind in _FAILURES else _UNREADABLE,), target.ran_on)
        if question.source.spec.kind == "numpy":
            findings = _judge_arrays(question.trial, reply["inputs"], reply["arrays"])
            return Report(tuple(findings), target.ran_on)
        saved, start = str(reply["module"]), str(reply.get("start"))
        steps = [
            SavedStep(int(s["number"]), str(s["call"]), str(s["after"]))
            for s in reply.get("steps", ())
        ]
    except (KeyError, TypeError, ValueError, AttributeError):
        return Report((_UNREADABLE,), target.ran_on)
    # By the time that an answer reaches a real GPU, the simulator has tested its accesses.
    judge = Judge(question.trial, target, target.ran_on != "cuda", timeout, output_dtypes=True)
    return judge.blame(judge.report(saved), start, steps)[0]


_FAILURES = ("signature", "error", "crash", "timeout", "too-large")


def _judge_arrays(trial: Trial, inputs: list[Array], outputs: list[Array]) -> Iterator[Finding]:
    shapes = [[array.shape for array in arrays] for arrays in (outputs, trial.expected)]
    if shapes[0] != shapes[1]:
        got, wanted = (
            ", ".join(describe(a.dtype, a.shape) for a in x) for x in (outputs, trial.expected)
        )
        yield Finding("signature", f"The result is {got}, but should be {wanted}.")
        return
    for position, (before, after) in enumerate(zip(trial.inputs, inputs, strict=True), 1):
        if not np.array_equal(before, after):
            yield Finding("input-modified", f"The function changes its argument number {position}.")
    outputs = [got.astype(want.dtype) for got, want in zip(outputs, trial.expected, strict=True)]
    names = ["out"] if len(outputs) == 1 else [f"out{n}" for n in range(len(outputs))]
    for name, array in zip(names, outputs, strict=True):
        if array.itemsize > 1 and (missing := native.still_poisoned(array)).any():
            # A NaN keeps its signature through arithmetic, so `+=` on the poison looks the same.
            finding = unwritten_output(name, missing)
            advice = "If you add to it with +=, set it to 0 first: it does not start as zeros."
            yield Finding(finding.kind, f"{finding.message}\n{advice}", finding.map)
            return
    yield from trial.compare(
        names, outputs, max(a.size for a in trial.inputs), [a.dtype.name for a in trial.inputs]
    )


def complaints(question: Question, reply: Reply, report: Report) -> list[str | None]:
    """For each requirement, None or what is missing. Only the worker loads a student's module."""
    source, reads = question.source, reply.get("element_reads")
    facts = {
        "launches": [asdict(launch) for launch in report.launches],
        "made_by_te": reply.get("te") is True,
        "element_reads": reads if type(reads) is int else 0,
    }
    request = {"folder": str(source.folder), "case": dict(question.case), "facts": facts}
    saved = None if source.spec.kind == "numpy" else reply["module"]
    try:
        return list(
            worker.stream(judge_requirements, limits.TIMEOUT_SECONDS, saved=saved, **request)
        )
    except (worker.Crashed, worker.TimedOut):
        return ["The program's structure could not be read."] * len(source.spec.requirements)


def judge_requirements(
    folder: str, case: Case, facts: dict[str, Any], saved: str | None
) -> Iterator[str | None]:
    nest = Nest("main", ()) if saved is None else read_nest(programs.load(saved), "main")
    facts["launches"] = tuple(map(Launch.from_dict, facts["launches"]))
    for requirement in Source(Path(folder)).spec.requirements:
        try:
            yield requirement.test(Work(case, nest, **facts))
        except (LookupError, ValueError, StopIteration):
            # The test looked for a block or a loop that this answer does not have.
            yield (
                f"Not met: {requirement.title}. The program lacks the blocks or loops it concerns."
            )
