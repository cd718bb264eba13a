"""Simulates a GPU program, and turns the bugs that the simulator records into findings.

Every GPU backend uses a `GpuProgram` to check a kernel before it runs on a device.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache

from mlckit.core import limits, sanitizer
from mlckit.core.arrays import LOOP_EXTENTS, unwritten_output
from mlckit.core.backend import Outcome, Reordered, ShowProgress
from mlckit.core.guard import is_fatal
from mlckit.core.sanitizer import sanitize
from mlckit.gpu.fixes import FixFinder
from mlckit.gpu.lowering import device_source, lower, with_index_tests
from mlckit.gpu.origins import Origins, Tile
from mlckit.gpu.simulator.intrinsics import IDLE_LANE
from mlckit.gpu.simulator.machine import ATOMIC_VERB, BY_NUMBER, MAX_ITERATIONS, REVERSED, SHUFFLED
from mlckit.gpu.simulator.run import Run, Simulator, Watcher
from mlckit.gpu.simulator.tensor_cores import TENSOR_CORE_VERB
from mlckit.gpu.simulator.threads import Bug
from mlckit.gpu.static_checks import check_bindings, check_calls, check_memory, exchanges_indices
from mlckit.ir.cost import read_cost
from mlckit.ir.events import read_events
from mlckit.ir.findings import Finding, KernelError, Unsupported, element, sort_findings
from mlckit.ir.kernels import is_tirx, short_reason
from mlckit.ir.program import Module
from mlckit.ir.records import Array

# The budget for trying fixes before they are advised.
_SECONDS_FOR_ADVICE = 5
_MAX_TRIALS = 24
_simulator_for = lru_cache(maxsize=16)(Simulator)


# The kind of finding for each of the simulator's more specific kinds of bug.
_KINDS = {
    "undefined-value": "uninitialized-read",
    "empty-fragment": "uninitialized-read",
    "divergent-barrier": "race",
    "absent-lane": "race",
    "outside-mask": "race",
    "unwaited-copy": "race",
    "masks-differ": "race",
    "fragment-stride": "misaligned",
    "fragment-start": "misaligned",
    "partial-warp": "thread-binding",
    "lanes-disagree": "thread-binding",
    "illegal": "error",
    "copy-size": "error",
    "signalled": "unsupported",
    "waiting": "unsupported",
    "no-such-fragment": "out-of-bounds",
    "short-layout": "out-of-bounds",
    "waiting-alone": "timeout",
}
_MADE_BY_TVM = "a scratch buffer that TVM added"
ONLY_A_REAL_GPU = 'Only a real GPU can run it, with target="cuda" and sanitize=False.'
_OWN_MEMORY = "Local memory belongs to one thread, which must write each element before using it."

_RACES = {  # how the cause ends, and the advice
    "race": ("with nothing to order them", ""),
    "benign-race": (
        "with the same value",
        "Any order gives the same result, but one store is enough. Let only one of them make it.",
    ),
    "signalled": (
        "with a fence and an atomic between them",
        f"The simulator cannot tell whether such a lock or flag orders them. {ONLY_A_REAL_GPU}",
    ),
}


class GpuProgram:
    """A lowered module that passed the static checks.

    The constructor raises KernelError otherwise.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.cost = read_cost(module)
        self.is_tirx = is_tirx(module["main"])
        self._indices_are_right = False
        findings = list(check_bindings(module))
        if refusal := limits.too_large_to_compile(self.cost):
            findings.append(refusal)
        if not findings:
            self.lowered = self._lower()
            findings += check_memory(module, self.lowered)
            with suppress(Unsupported):  # a real GPU may still run it
                findings += check_calls(self.simulator.functions.values(), module)
        if findings:
            raise KernelError(sort_findings(findings))

    def _lower(self, unroll: bool = True) -> Module:
        """Lower the module for the simulator, and report a barrier that TVM cannot insert."""
        module = with_index_tests(self.module) if self.is_tirx else self.module
        try:
            return lower(module, readable=True, unroll=unroll)
        except RuntimeError as error:
            if "Cannot insert syncs inside condition" not in str(error):
                raise
            finding = Finding(
                "race",
                "Threads exchange shared memory inside a condition, "
                "where TVM cannot put the barrier.",
                advice="Close the condition between the writes and the reads, "
                "or use factors that divide the extent.",
            )
            raise KernelError([finding]) from None

    @property
    def simulator(self) -> Simulator:
        """The cached simulator for the lowered module. Raises Unsupported."""
        return _simulator_for(self.module, self.lowered)

    def index_findings(self, given: Sequence[Array]) -> tuple[Finding, ...]:
        """Check each index before flattening, which hides an overrun into the next row."""
        if self.is_tirx:  # the simulator checks each axis of a TIRx kernel itself
            return ()
        findings: tuple[Finding, ...] = ()
        if not self._is_proved_in_bounds:
            # The sanitizer runs one thread after another, so threads cannot pass indices around.
            if exchanges_indices(self.module):
                return ()
            try:
                findings = sanitize(self.module, given, inputs=0, indices_only=True).findings
            except Unsupported:
                return ()
        self._indices_are_right = not findings
        return findings

    @cached_property
    def _is_proved_in_bounds(self) -> bool:
        """Whether static analysis proves that every index is in bounds."""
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
        """Run the program on the simulator. The outcome has no arrays if it cannot be simulated.

        `given` are the leading arguments, of which the first `inputs` must stay unchanged. The
        other arguments are allocated. `watcher` supplies an observer for each launch.
        """
        if refusal := limits.too_large_to_simulate(self.cost):
            return Outcome((refusal,))
        try:
            run = self.simulator.run(given, inputs, watcher, show_progress)
            findings = self._findings(run, given, inputs, BY_NUMBER)
            outcome = Outcome(findings, run.arrays, tuple(run.launches), unread=run.unread)
            # Adding in another order changes only the rounding, which only a check looks at.
            order_matters = self.simulator.has_atomics if inputs else run.used_an_atomics_result
            if order_matters and not (watcher or is_fatal(findings)):
                outcome = self._in_other_orders(outcome, given, inputs)
        except Unsupported as construct:
            cause = f"The simulator cannot run {construct}."
            refusal = Finding("unsupported", cause, advice=ONLY_A_REAL_GPU)
            return Outcome((refusal,), cannot_follow=str(construct))
        if {finding.kind for finding in outcome.findings} == {"unsupported"}:
            return Outcome(outcome.findings, cannot_follow="threads that wait for each other")
        return replace(outcome, excused_a_race=any(bug.kind == "benign-race" for bug in run.bugs))

    def _in_other_orders(self, outcome: Outcome, given: Sequence[Array], inputs: int) -> Outcome:
        """Run again with the atomics in other orders, since a GPU guarantees no order."""
        reordered = []
        for order in (REVERSED, SHUFFLED):
            run = self.simulator.run(given, inputs, order=order)
            findings = self._findings(run, given, inputs, order)
            if is_fatal(findings):
                when = f"This is when threads reach the atomics {order}, as on a GPU they may."
                findings = tuple(replace(f, evidence=f"{f.evidence}\n{when}") for f in findings)
                return replace(outcome, findings=findings)
            reordered.append(Reordered(order, run.arrays))
        return replace(outcome, reordered=reordered)

    def _findings(
        self, run: Run, given: Sequence[Array], inputs: int, order: str
    ) -> tuple[Finding, ...]:
        """Return the findings for a run's bugs and unwritten outputs, with tested advice."""

        def simulate(edited: Simulator) -> list[Bug]:
            return edited.run(given, inputs, order=order).bugs

        def with_loops_as_written() -> Simulator:
            return Simulator(self.module, self._lower(unroll=False), unroll=False)

        trials = int(_SECONDS_FOR_ADVICE / limits.rough_seconds(self.cost, simulated=True))
        fixes = FixFinder(with_loops_as_written, simulate, min(trials, _MAX_TRIALS), self.is_tirx)
        bugs = [bug for bug in run.bugs if bug.kind != "benign-race"]
        if inputs and not bugs:  # only a check gives warnings, and they would hide an error
            outputs = {
                param.name for param in self.simulator.params
            }  # threads may all fill a cache
            bugs = [bug for bug in run.bugs if bug.buffer in outputs][:1]
        findings = [self._explain(bug, fixes) for bug in bugs]
        extents = "the numbers of blocks and threads, the guards" if self.is_tirx else LOOP_EXTENTS
        findings += [unwritten_output(name, mask, extents) for name, mask in run.unwritten.items()]
        return sort_findings(findings)

    @cached_property
    def cuda_refusal(self) -> Finding | None:
        """The finding if TVM cannot generate CUDA for the program, or else None.

        The simulator must not pass a program that would fail to compile.
        """
        try:
            device_source(lower(self.module) if self.is_tirx else self.lowered)
        except (RuntimeError, ValueError) as error:
            return Finding("error", "TVM cannot write this kernel as CUDA.", short_reason(error))
        return None

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.module)

    def _explain(self, bug: Bug, fixes: FixFinder) -> Finding:
        """Return a bug's finding, with any advice that depends on the whole program."""
        finding = fixes.with_advice(_explain_bug(bug, self.origins), bug)
        if finding.kind == "out-of-bounds" and self._indices_are_right:
            advice = "The program is in bounds, but TVM's lowering lost a guard."
            return replace(finding, advice=f"{advice} Use factors that divide the extent.")
        stores = (self.origins.source_of(actor.at) for actor in bug.actors if not actor.line)
        blocks = (store.block for store in stores if store)
        if finding.kind == "race" and any(name.endswith(("_init", "_update")) for name in blocks):
            advice = "If a reduction loop is bound to threads, leave out decompose_reduction."
            return replace(finding, advice=f"{finding.advice}\n{advice}")
        return finding


# Lowering is slow, and a backend needs its result to admit, to inspect and to run a module.
gpu_program = lru_cache(maxsize=256)(GpuProgram)


def _explain_bug(bug: Bug, origins: Origins) -> Finding:
    """Describe a bug in the terms of the student's program.

    The advice for a race is left empty here, because `FixFinder` supplies it.
    """
    actor = bug.actor
    layout = origins.layouts.get(bug.buffer)
    buffer = bug.buffer if layout or bug.buffer == IDLE_LANE else _MADE_BY_TVM
    index = list(bug.indices) or (layout and layout.index(bug.index))
    place = element(buffer, index) if index else f"an element of {buffer}"
    access = f"{actor.verb} {place}"
    quote = origins.quote
    evidence = f"In {quote(actor.at)}"
    match bug.kind:
        case "race" | "benign-race" | "signalled" if other := bug.other:
            also = "also " if other.verb == actor.verb else ""
            ending, advice = _RACES[bug.kind]
            cause = f"{access}, and {other.name} {also}{other.verb} it, {ending}"
            if quote(other.at) != quote(actor.at):
                evidence += f"\nAnd in {quote(other.at)}"
        case "waiting":
            cause = "waits in a loop for another thread, as at a lock"
            evidence += "\nThe simulator runs all threads in step, so the other one cannot go on."
            advice = ONLY_A_REAL_GPU
        case "waiting-alone":
            cause = "waits in a loop for a value to change, and so does every other thread"
            advice = "Check the value that it starts with. No thread is left to change it."
        case "illegal":
            cause = f"makes a call that CUDA does not allow: {bug.detail}"
            advice = "Use one of those."
        case "copy-size":
            cause = f"reads {bug.index} bytes for a copy of {bug.size}"
            advice = f"The number of bytes to read must be from 0 to {bug.size}."
        case "masks-differ":
            cause = f"gives a {actor.verb} the mask {bug.index:#x}, but a lane in it gives another"
            advice = "Every lane that a mask names must give that same mask."
        case "unwaited-copy" if other := bug.other:
            copier = "its own" if other.name == actor.name else f"{other.name}'s"
            cause = f"{access}, which {copier} copy may not have filled yet"
            evidence += f"\nThe copy starts in {quote(other.at)}"
            advice = "Commit the copy's group and wait for it, before the barrier and the read. "
            advice += "wait_group(n) does not wait for the last n groups."
        case "absent-lane":
            cause = f"skips a {actor.verb} that others in its warp need it for"
            advice = "Move it out of the condition, and keep only the use of its result inside."
            if actor.verb == TENSOR_CORE_VERB:
                advice = (
                    "All 32 threads of a warp take each such step. Move it out of the condition."
                )
        case "outside-mask":
            cause = f"takes part in a {actor.verb}, but its lane is not in the mask {bug.index:#x}"
            advice = "The mask needs a bit for each lane that takes part: 0xFFFFFFFF for all 32."
        case "partial-warp":
            cause = "is the last of a warp with fewer than 32 threads, which tensor cores need"
            advice = "Give each block a multiple of 32 threads, with 32 of them along threadIdx.x."
        case "lanes-disagree":
            cause = f"gives a tensor core another {bug.detail} than the first thread of its warp"
            advice = "A warp takes this step as one, so its arguments may not depend on the lane."
        case "fragment-stride":
            cause = f"{actor.verb} a tile of {buffer} whose rows are {bug.index} elements apart"
            evidence += f"\nThat is {bug.index * bug.size} bytes, "
            evidence += "and tensor cores need a multiple of 16."
            advice = f"Give the real length of a row, padded to a multiple of {16 // bug.size}."
        case "fragment-start":
            cause = f"{actor.verb} a tile at {place}, "
            cause += f"{bug.index * bug.size:,} bytes into the buffer"
            evidence += "\nTensor cores need a multiple of 32."
            advice = f"Start each tile at a multiple of {32 // bug.size} elements."
        case "no-such-fragment":
            cause = f"{actor.verb} fragment {bug.index} of {buffer}, which holds {bug.size}"
            advice = "That index counts whole fragments, and not their elements."
        case "empty-fragment":
            cause = f"uses a fragment of {buffer} that nothing has filled or loaded"
            advice = "Load each operand, and fill the accumulator with zeros, before the product."
        case "out-of-bounds":
            extent = f"shape {layout.shape}" if layout else f"only {bug.size:,} elements"
            cause = f"{access}, but {buffer} has {extent}"
            advice = "Check the index, and guard the threads past the end."
            if "_matrix_sync(" in actor.at.text:
                advice = "Check the tile's offset, and its stride, which is the length of a row."
            elif re.search(rf"cta_(sum|max|min)\(.*{re.escape(buffer)}\.ptr_to", actor.at.text):
                advice = f"Give {buffer} an element for each warp, and the call their number."
        case "short-layout":
            cause = f"{actor.verb} an element of {buffer} that lies at offset {bug.index:,}, "
            cause += f"but only {bug.size:,} elements are allocated"
            evidence += "\nIts indices are in range, but its layout or its view reaches further."
            advice = "To pad the rows, give the buffer a longer last axis."
        case "misaligned" if vector := bug.vector:
            what = (
                f"a vector of {vector.lanes}" if vector.lanes > 1 else f"{vector.alignment} bytes"
            )
            is_part = vector.address // vector.itemsize != bug.index
            cause = f"{actor.verb} {what} at {place}, "
            cause += f"{vector.address:,} bytes into {'its pool' if is_part else 'the buffer'}"
            evidence += f"\nA GPU faults unless that is a multiple of {vector.alignment}."
            advice = _alignment_advice(max(1, vector.alignment // vector.itemsize), layout)
            if (vector.address - bug.index * vector.itemsize) % vector.alignment and is_part:
                advice = f"Allocate {buffer} with align={vector.alignment}."
        case "uninitialized-read":
            cause = f"{access} before any thread has written it"
            advice = f"Check that the threads between them fill all of {buffer} first."
            if actor.verb == ATOMIC_VERB:
                advice = f"Nothing starts at 0. Set {buffer} first: "
                advice += "before a barrier, or in an earlier kernel."
        case "undefined-value":
            cause = f"takes an undefined value from {buffer}, and {actor.verb}"
            advice = _OWN_MEMORY
            if buffer == IDLE_LANE:
                advice = (
                    "A shuffle gets a value only from a lane that is in its mask, and takes part."
                )
        case "input-modified":
            cause = f"{access}, but {buffer} is an input"
            advice = sanitizer.LEAVE_INPUTS_ALONE
        case "divergent-barrier":
            cause = "skips a barrier that others in its block wait at"
            advice = "Move the barrier out of the condition."
        case "division-by-zero":
            cause = "divides an integer by 0"
            advice = sanitizer.GUARD_THE_DIVISION
        case "timeout":
            cause = sanitizer.ENDLESS_LOOP.format(MAX_ITERATIONS)
            advice = sanitizer.BRING_IT_TO_AN_END
    return Finding(
        _KINDS.get(bug.kind, bug.kind), f"{actor.name.capitalize()} {cause}.", evidence, advice
    )


def _alignment_advice(multiple: int, layout: Tile | None) -> str:
    """Return advice on aligning a vector access to a multiple of `multiple` elements."""
    serial = "leave that loop serial, in place of vectorize"
    if not layout or len(layout.shape) < 2 or layout.strides[-2] % multiple == 0:
        return f"Start each vector at a multiple of {multiple} elements, or {serial}."
    rows = f"Its rows are {layout.strides[-2]} elements apart."
    if layout.strides[-2] == layout.shape[-1]:
        return f"{rows} Use vectors whose length divides that, or {serial}."
    return f"{rows} Pad them to a multiple of {multiple}, with offset={multiple}, or {serial}."
