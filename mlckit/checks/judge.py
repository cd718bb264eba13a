"""Runs a saved program in the worker, and judges what comes back."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from mlckit.checks import job, limits
from mlckit.checks.model_job import RUNNING
from mlckit.checks.trial import Trial
from mlckit.launches import Launch
from mlckit.report import BLOCK_KINDS, Finding, Report, in_order
from mlckit.runtime import worker
from mlckit.runtime.targets import Target

_CHANGED_RESULT = {
    *("out-of-bounds", "uninitialized-read", "race", "division-by-zero"),
    *("unwritten-output", "wrong-result"),
}
# TVM takes these on trust, so a wrong result after one of them is not TVM's doing.
_ON_TRUST = (
    *("unsafe_", "tensorize", "annotate_buffer_access", "disable_predication=True"),
    *("assume_injective_transform=True", "transform_layout"),
)
_SCAN_SECONDS = 10


@dataclass(frozen=True)
class SavedStep:
    number: int
    call: str
    after: str  # the module, saved


@dataclass(frozen=True)
class Judge:
    trial: Trial
    target: Target
    sanitize: bool = True
    timeout: float = limits.TIMEOUT_SECONDS
    output_dtypes: bool = False  # whether the outputs must have the reference's dtypes
    may_call: Sequence[str] | None = None  # the outside functions that are allowed; None for all
    is_model: bool = False
    edit: str | None = None  # see `job.load_edit`

    def report(self, saved: str) -> Report:
        trial, findings = self.trial, []
        facts: dict[str, Any] = {"stage": "starting"}
        outputs = [(a.shape, a.dtype.name if self.output_dtypes else None) for a in trial.expected]
        request = {"inputs": trial.inputs, "outputs": outputs, "target": asdict(self.target)}
        messages = worker.stream(
            job.examine,
            self.timeout,
            saved=saved,
            sanitized=self.sanitize,
            may_call=self.may_call,
            is_model=self.is_model,
            edit=self.edit,
            **request,
        )
        try:
            for message in messages:
                facts |= message
                findings += [Finding.from_dict(message["finding"])] if "finding" in message else []
        except worker.OverLimit as limit:
            findings.append(Finding("too-large", f"Stopped while {facts['stage']}: {limit}."))
        except worker.Crashed as death:
            findings.append(_crash(facts["stage"], str(death)))
        except worker.TimedOut:
            findings.append(_timeout(facts["stage"], self.timeout))

        notes = (*filter(None, [self.target.note]), *trial.notes, *facts.get("notes", ()))
        if "outputs" in facts:
            wrong = list(trial.compare(facts["names"], facts["outputs"], **facts["rounding"]))
            findings += wrong
            literal = wrong and facts.get("literal")
            if literal and not any(trial.compare(facts["names"], literal, **facts["rounding"])):
                notes += ("Run as written, these loops are right. TVM's compiled code is not.",)
        if findings and facts["stage"] == RUNNING:  # it may have written anywhere
            worker.retire()
        if not self.sanitize and not self.edit and self.target.ran_on != "sim":
            notes += ("The sanitizer was off: memory accesses and races were not checked.",)
        launches = tuple(map(Launch.from_dict, facts.get("launches", ())))
        return Report(
            in_order(findings), self.target.ran_on, notes, None, launches, facts.get("seconds")
        )

    def blame(
        self, report: Report, start: str, steps: Sequence[SavedStep]
    ) -> tuple[Report, int | None]:
        """Add the first step that changed the result to `report`. Also gives that step's index."""
        # Halfway through its schedule, a GPU program is not yet one that can run.
        if not steps or not changed_result(report) or self.target.ran_on != "cpu":
            return report, None
        if changed_result(at_start := self.report(start)):
            note = "The program was already wrong before its first schedule step."
            return replace(report, notes=(*report.notes, note)), None

        # One step at a time, since a later one can hide a fault. Halve when that takes too long.
        low, high, deadline = 0, len(steps) - 1, time.monotonic() + _SCAN_SECONDS
        while low < high:
            probe = low if time.monotonic() < deadline else (low + high) // 2
            if changed_result(self.report(steps[probe].after)):
                high = probe
            else:
                low = probe + 1

        call = steps[low].call
        cautions = [note for note in at_start.notes if note.startswith("Block")]
        verdict = cautions[0] if cautions else _verdict(at_start, call)
        first = next(finding for finding in report.findings if finding.kind in _CHANGED_RESULT)
        evidence = first.message.rpartition("\n")[0]  # its advice was for a hand-written program
        step = f"The result was right until step {steps[low].number}:  {call}"
        named = replace(first, message=f"{evidence}\n{step}\n{verdict}")
        findings = tuple(named if finding is first else finding for finding in report.findings)
        return replace(report, findings=findings), low


def _verdict(at_start: Report, call: str) -> str:
    if any(finding.kind in BLOCK_KINDS for finding in at_start.findings):
        return "The step relies on the block's declarations, so mend those first."
    if any(word in call for word in _ON_TRUST):
        return "TVM takes this step on trust, so check what it promises."
    return "TVM accepted this step, but miscompiles it. Undo it, or apply it somewhere else."


def changed_result(report: Report) -> bool:
    return any(finding.kind in _CHANGED_RESULT for finding in report.findings)


def _crash(stage: str, how: str) -> Finding:
    advice = (
        "The usual causes are an index out of bounds, a huge local buffer and an unknown function."
    )
    return Finding("crash", f"The worker process died while {stage} ({how}).\n{advice}")


def _timeout(stage: str, seconds: float) -> Finding:
    advice = "Look for a loop that never ends, or try a smaller size."
    return Finding("timeout", f"Stopped after {seconds:g} s while {stage}.\n{advice}")
