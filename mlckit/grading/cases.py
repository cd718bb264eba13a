"""The grader's side of one case: the request to send, and the verdict on the reply."""

import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from mlckit.checks.evidence import unwritten_output
from mlckit.checks.judge import Judge, SavedStep
from mlckit.checks.trial import Trial, count_inputs, random_array, random_arrays, random_inputs
from mlckit.grading.answers import Reply, Request
from mlckit.grading.catalogue import Source
from mlckit.grading.spec import Case, Network
from mlckit.ir import models
from mlckit.ir import program as programs
from mlckit.ir.program import Array, Param, describe
from mlckit.report import Finding, Report
from mlckit.runtime import native, worker
from mlckit.runtime.targets import Target

MAX_MESSAGE = 2000  # characters

_UNREADABLE = Finding("error", "The answer handed back something that the grader cannot read.")


@dataclass(frozen=True)
class Question:
    source: Source
    case: Case
    trial: Trial
    request: Request
    hidden: bool

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.case.items())


def questions(source: Source, seed: int) -> list[Question]:
    """The cases that students see come first."""
    cases, shown = [*source.spec.cases, *source.hidden_cases], len(source.spec.cases)
    return [_question(source, case, seed + n, n >= shown) for n, case in enumerate(cases)]


def timed_question(source: Source) -> Question:
    assert source.spec.timed is not None
    return _question(source, source.spec.timed, 0, False)


def _question(source: Source, case: Case, seed: int, hidden: bool) -> Question:
    spec = source.spec
    request: Request = {"id": source.id, "kind": spec.kind, "starter": source.starter_fingerprint}
    start, rng = spec.start(**case) if spec.start else None, np.random.default_rng(seed)
    reference, is_model = spec.reference, spec.model
    if inspect.isfunction(reference) and "case" in inspect.getfullargspec(reference).kwonlyargs:
        reference = partial(reference, case=case)
    if isinstance(start, Network):
        inputs, is_model = [random_array(start.input_shape, spec.dtype, rng)], True
        request["network"] = vars(start)
    elif start is not None and (model := models.pick_model(start, None)) is not None:
        inputs = random_arrays(models.sample_sizes(model), models.parameters(model), seed)
        request["start"], is_model = programs.save(model), True
    elif start is not None:
        module = programs.isolate(*programs.pick_function(start, None))
        count = count_inputs(reference) or programs.count_inputs(programs.parameters(module))
        inputs, request["start"] = random_inputs(module, count, seed), programs.save(module)
    else:
        assert spec.inputs is not None
        inputs = [random_array(shape, spec.dtype, rng) for shape in spec.inputs(**case)]
    trial, request["model"] = Trial.drawn(reference, inputs), is_model
    if spec.kind == "numpy":
        blanks = [native.poisoned(Param("", a.shape, a.dtype.name)) for a in trial.expected]
        request |= {"inputs": trial.inputs, "outputs": blanks}
    elif spec.kind == "program":
        request["arguments"] = list(case.values())
        request["refuses"] = (
            [list(bad.values()) for bad in spec.refuses] if case is spec.cases[0] else []
        )
    return Question(source, case, trial, request, hidden)


def report_on(
    question: Question, reply: Reply, target: Target, timeout: float, sanitize: bool = True
) -> Report:
    """The reply comes from a student's process, so nothing about its form can be assumed."""
    try:
        if "blank" in reply:
            return Report((Finding("error", _brief(reply["blank"])),), target.ran_on)
        if "failure" in reply:
            finding = Finding(reply["failure"]["kind"], _brief(reply["failure"]["message"]))
            return Report((finding if finding.kind in _FAILURES else _UNREADABLE,), target.ran_on)
        if question.source.spec.kind == "numpy":
            findings = _judge_arrays(question.trial, reply["inputs"], reply["arrays"])
            return Report(tuple(findings), target.ran_on)
        saved, start = str(reply["module"]), str(reply.get("start"))
        steps = [
            SavedStep(int(s["number"]), _brief(s["call"]), str(s["after"]))
            for s in reply.get("steps", ())
        ]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return Report((_UNREADABLE,), target.ran_on)
    on_device, allows = target.ran_on == "cuda", question.source.spec.allows
    judge = Judge(
        question.trial,
        target,
        sanitize and not on_device,
        timeout,
        True,
        list(allows),
        question.request["model"],
    )
    # By the time that an answer reaches a real GPU, the simulator has tested its accesses.
    # The driver could not work in the sandbox.
    with worker.confined(None) if on_device else nullcontext():
        return judge.blame(judge.report(saved), start, steps)[0]


def _brief(text: object) -> str:
    return str(text)[:MAX_MESSAGE]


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
