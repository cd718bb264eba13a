"""Lowers a function for a GPU, and runs it on the simulator."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache

from mlckit.backends import limits
from mlckit.backends.arrays import LOOP_EXTENTS, arguments, unwritten_output
from mlckit.backends.base import Outcome, ShowProgress
from mlckit.backends.cpu.sanitizer import sanitize
from mlckit.backends.gpu.bindings import binding_faults, memory_faults
from mlckit.backends.gpu.faults import explain_fault
from mlckit.ir import lowering
from mlckit.ir.bindings import exchanges_indices
from mlckit.ir.by_hand import is_tirx, with_index_tests
from mlckit.ir.cost import read_cost
from mlckit.ir.instrument.events import read_events
from mlckit.ir.origins import Origins
from mlckit.ir.program import Module
from mlckit.ir.signature import parameters
from mlckit.records.findings import Finding, KernelError, Unsupported, in_order
from mlckit.records.params import Array
from mlckit.simulator.run import Simulator, Watcher


class GpuProgram:
    """A module that can be launched. Raises KernelError for one that cannot."""

    def __init__(self, module: Module) -> None:
        self.module, self.cost = module, read_cost(module)
        self.is_tirx, self._indices_are_right = is_tirx(module["main"]), False
        faults = [*binding_faults(module), *filter(None, [limits.too_large_to_compile(self.cost)])]
        if not faults:
            self.lowered = _lower(with_index_tests(module) if self.is_tirx else module)
            faults = list(memory_faults(module, self.lowered))
        if faults:
            raise KernelError(in_order(faults))

    def index_faults(self, given: Sequence[Array]) -> tuple[Finding, ...]:
        """Test each index before lowering flattens it, which hides an overrun into the next row."""
        if not self.is_tirx and self._is_proved_in_bounds:
            self._indices_are_right = True
            return ()
        # That run takes one thread after another. Where it cannot, only flat indices are tested,
        # but for TIRx, whose axes the simulator tests.
        if not self.is_tirx and not exchanges_indices(self.module):
            with suppress(Unsupported):
                faults = sanitize(self.module, given, inputs=0, indices_only=True).findings
                self._indices_are_right = not faults
                return faults
        return ()

    @cached_property
    def _is_proved_in_bounds(self) -> bool:
        try:
            found = read_events(self.module)
        except Unsupported:
            return False
        is_open = any(event.kind == "claim" for event in found.events)
        return found.is_complete and not (is_open or found.escaped)

    def simulate(
        self,
        given: Sequence[Array],
        inputs: int,
        watcher: Watcher | None = None,
        show_progress: ShowProgress = lambda share: None,
    ) -> Outcome:
        """Run on the leading arguments, of which the first `inputs` must stay unchanged.

        The outcome has no arrays if the simulator cannot run the program.
        """
        if refusal := limits.too_large_to_simulate(self.cost):
            return Outcome((refusal,))
        params = parameters(self.module)
        arrays = arguments(params, given)
        try:
            run = _simulator(self.module, self.lowered).run(
                arrays, len(given), inputs, watcher, show_progress
            )
        except Unsupported as construct:
            advice = 'Only a real GPU can run it, with target="cuda" and sanitize=False.'
            cause = f"The simulator cannot run {construct}."
            refusal = Finding("unsupported", cause, advice=advice)
            return Outcome((refusal,), cannot_follow=str(construct))
        findings = [
            self._with_better_advice(explain_fault(f, self.origins, self.is_tirx))
            for f in run.faults
        ]
        extents = "the numbers of blocks and threads, the guards" if self.is_tirx else LOOP_EXTENTS
        findings += [
            unwritten_output(params[n].name, mask, extents) for n, mask in run.unwritten.items()
        ]
        return Outcome(
            in_order(findings),
            arrays,
            tuple(run.launches),
            unread=run.unread,
            excused_a_race=run.excused_a_race,
        )

    def require_cuda_source(self) -> None:
        lowering.device_source(lowering.lower(self.module) if self.is_tirx else self.lowered)

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.module)

    def _with_better_advice(self, finding: Finding) -> Finding:
        if finding.kind == "out-of-bounds" and self._indices_are_right:
            advice = "The program is in bounds, but TVM's lowering lost a guard."
            return replace(finding, advice=f"{advice} Use factors that divide the extent.")
        if finding.kind == "race" and re.search(r'block "[^"]*_(init|update)"', finding.evidence):
            advice = "If a reduction loop is bound to threads, leave out decompose_reduction."
            return replace(finding, advice=f"{finding.advice}\n{advice}")
        return finding


# Lowering is slow, and a backend needs its result to admit, to inspect and to run a module.
gpu_program = lru_cache(maxsize=256)(GpuProgram)
_simulator = lru_cache(maxsize=16)(Simulator)


def _lower(module: Module) -> Module:
    try:
        return lowering.lower(module, readable=True)
    except RuntimeError as error:
        if "Cannot insert syncs inside condition" not in str(error):
            raise
        finding = Finding(
            "race",
            "Threads exchange shared memory inside a condition, where TVM cannot put the barrier.",
            advice="Close the condition between the writes and the reads, "
            "or use factors that divide the extent.",
        )
        raise KernelError([finding]) from None
