"""Sends candidates to the worker, and holds their values against the untuned program's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from mlckit.checks import trial as comparison
from mlckit.checks.check import arguments_for
from mlckit.ir import program as programs
from mlckit.ir.cost import read_cost
from mlckit.ir.program import Array, Module
from mlckit.library.tuning import jobs
from mlckit.library.tuning.history import Candidate, History, Trial
from mlckit.runtime import worker
from mlckit.runtime.targets import Target, resolve

_FINALISTS = 4
_BASELINE_PATIENCE = 6  # times the timeout: plain loops can be very slow


class Track:
    def __init__(
        self, module: Module, name: str, where: Target, inputs: Sequence[Any] | None, timeout: float
    ) -> None:
        self._module, self._name, self._where, self._timeout = module, name, where, timeout
        alone = programs.isolate(module, name)
        params = programs.parameters(alone)
        if loose := [p for p in params if any(isinstance(size, str) for size in p.shape)]:
            raise ValueError(f"Tuning needs fixed shapes, but {name} has {loose[0]}.")
        count = programs.count_inputs(params)
        if count == len(params):
            raise ValueError(f"{name} has no output to compare. List its outputs last.")
        if inputs is not None and not isinstance(inputs, list | tuple):
            raise TypeError(f"inputs= takes a list of arrays, not {type(inputs).__name__}.")
        if inputs is not None and not count <= len(inputs) <= len(params):
            names = ", ".join(param.name for param in params[:count])
            raise ValueError(f"inputs= needs an array for each of {names}, but has {len(inputs)}.")
        self._inputs, self._given = arguments_for(alone, inputs)[:count], inputs is not None
        self._outputs = [param.name for param in params[count:]]
        self._untuned, self._cost = programs.save(alone), read_cost(alone)
        self._saved: dict[int, str] = {}

    def start(self) -> float:
        """Run the untuned program, for the values that every candidate must give, and its time."""
        make = comparison.Trial.given if self._given else comparison.Trial.drawn
        self._expected = make(self._reference, self._inputs)
        self._inputs = self._expected.inputs
        return self._baseline

    def _reference(self, *inputs: Array) -> list[Array]:
        # A program with no thread bindings cannot run on a GPU.
        unbound = self._where.ran_on == "cuda" and not self._cost.threads
        where = resolve("cpu") if unbound else self._where
        facts = self._ask(self._untuned, inputs, where, self._timeout * _BASELINE_PATIENCE, None)
        if "failure" in facts:
            raise ValueError(
                f"{self._name} fails before any tuning: {facts['message']}\n"
                "mk.check can say more about why."
            )
        self._baseline: float = facts["seconds"]
        return list(facts["outputs"])

    def run(self, number: int, candidate: Candidate, to_beat: float | None) -> Trial:
        whole = self._module.clone()
        whole[self._name] = candidate.func
        saved = self._saved[number] = programs.save(programs.isolate(whole, self._name))
        facts = self._ask(saved, self._inputs, self._where, self._timeout, to_beat)
        trial = Trial(number, candidate.decisions, candidate.trace)
        if "failure" in facts:
            return replace(trial, failure=facts["failure"], message=facts["message"])
        rounding = self._cost.reduction_length, self._cost.arithmetic
        for finding in self._expected.compare(self._outputs, facts["outputs"], *rounding):
            evidence = finding.message.rpartition("\n")[0]  # its advice is for a student's loops
            return replace(trial, failure=finding.kind, message=evidence)
        return replace(trial, seconds=facts["seconds"])

    def final(self, history: History) -> History:
        """Time the leaders again, in turns: the least of many noisy times is partly luck."""
        numbers = [trial.number for trial in history.ranking[:_FINALISTS]]
        if len(numbers) < 2:
            return history
        with suppress(worker.Crashed, worker.TimedOut, worker.JobFailed):
            *_, seconds = worker.stream(
                jobs.in_turns,
                self._timeout * _FINALISTS,
                saved=[self._saved[number] for number in numbers],
                inputs=self._inputs,
                target=asdict(self._where),
            )
            return replace(history, finals=dict(zip(numbers, seconds, strict=True)))
        return history

    def _ask(
        self,
        saved: str,
        inputs: Sequence[Array],
        where: Target,
        timeout: float,
        to_beat: float | None,
    ) -> dict[str, Any]:
        facts: dict[str, Any] = {"stage": "starting"}
        request = {"saved": saved, "inputs": list(inputs), "target": asdict(where)}
        try:
            for message in worker.stream(jobs.try_out, timeout, to_beat=to_beat, **request):
                facts |= message
        except worker.Crashed as death:
            return {"failure": "crash", "message": f"It died while {facts['stage']} ({death})."}
        except worker.TimedOut:
            message = f"It was still {facts['stage']} after {timeout:g} s. timeout= allows longer."
            return {"failure": "timeout", "message": message}
        if "failure" in facts and facts["stage"] != "compiling":  # it may have written anywhere
            worker.retire()
        return facts
