"""Prepares a program for a GPU, runs it on the simulator, and puts what failed into words."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mlckit.checks import limits
from mlckit.checks.bindings import binding_faults, memory_faults
from mlckit.checks.evidence import element, unwritten_output
from mlckit.checks.sanitizer import sanitize
from mlckit.ir import lowering
from mlckit.ir.bindings import exchanges_indices
from mlckit.ir.cost import read_cost
from mlckit.ir.nest import read_nest
from mlckit.ir.plain import Unsupported
from mlckit.ir.program import Array, Module, parameters
from mlckit.launches import Dim3, Launch
from mlckit.report import Finding, KernelError, in_order
from mlckit.runtime import native
from mlckit.runtime.sim.machine import MAX_TURNS
from mlckit.runtime.sim.run import Simulator, Watcher
from mlckit.runtime.sim.threads import Actor, Fault


@dataclass(frozen=True)
class Simulation:
    findings: tuple[Finding, ...]
    arrays: list[Array]
    launches: tuple[Launch, ...]


class GpuProgram:
    """A module that can be launched. Raises KernelError for one that cannot."""

    def __init__(self, module: Module) -> None:
        self.module, self.cost = module, read_cost(module)
        self._indices_are_right = False
        faults = [*binding_faults(module), *filter(None, [limits.too_large_to_compile(self.cost)])]
        if not faults:
            self.lowered = _lower(module)
            faults = list(memory_faults(self.lowered))
        if faults:
            raise KernelError(in_order(faults))

    def index_faults(self, given: Sequence[Array]) -> tuple[Finding, ...]:
        """Lowering flattens the indices, so an overrun into the next row shows only before it."""
        # That run takes one thread after another. Where it cannot, only flat indices are tested.
        if not exchanges_indices(self.module):
            with suppress(Unsupported):
                faults = sanitize(self.module, given, inputs=0, indices_only=True).findings
                self._indices_are_right = not faults
                return faults
        return ()

    def simulate(
        self, given: Sequence[Array], inputs: int, watcher: Watcher | None = None
    ) -> Simulation:
        """The first `inputs` of `given` must stay unchanged. Raises `plain.Unsupported`."""
        if refusal := limits.too_large_to_simulate(self.cost):
            raise KernelError([refusal])
        params = parameters(self.module)
        arrays = native.arguments(params, given)
        run = Simulator(self.lowered).run(arrays, len(given), inputs, watcher)
        shapes = {param.name: param.sizes for param in params}
        findings = [self._with_better_advice(_explain(fault, shapes)) for fault in run.faults]
        findings += [unwritten_output(params[n].name, mask) for n, mask in run.unwritten.items()]
        return Simulation(in_order(findings), arrays, tuple(run.launches))

    def _with_better_advice(self, finding: Finding) -> Finding:
        blocks = [block.name for block in read_nest(self.module, "main").blocks]
        if finding.kind == "out-of-bounds" and self._indices_are_right:
            advice = (
                "The program is in bounds, but TVM's lowering lost a guard. "
                "Use factors that divide the extent."
            )
        elif finding.kind == "race" and any(name.endswith("_update") for name in blocks):
            advice = "If a reduction loop is bound to threads, leave out decompose_reduction."
        else:
            return finding
        evidence = (
            finding.message if finding.kind == "race" else finding.message.rpartition("\n")[0]
        )
        return Finding(finding.kind, f"{evidence}\n{advice}")


def _lower(module: Module) -> Module:
    try:
        return lowering.lower(module, readable=True)
    except RuntimeError as error:
        if "Cannot insert syncs inside condition" not in str(error):
            raise
        message = (
            "Threads exchange shared memory inside a condition, where TVM cannot put the barrier.\n"
            "Close the condition between the writes and the reads, "
            "or use factors that divide the extent."
        )
        raise KernelError([Finding("race", message)]) from None


def unsupported(construct: Unsupported) -> Finding:
    advice = 'Only a real GPU can run it, with target="cuda" and sanitize=False.'
    return Finding("unsupported", f"The simulator cannot run {construct}.\n{advice}")


def position(index: Dim3) -> str:
    """`5`, or `(5, 2)`: without the trailing axes that are 0."""
    used = list(index)
    while len(used) > 1 and not used[-1]:
        used.pop()
    return str(used[0]) if len(used) == 1 else str(tuple(used))


def _name(actor: Actor) -> str:
    return f"thread {position(actor.thread)} of block {position(actor.block)}"


def _explain(fault: Fault, shapes: dict[str, tuple[int, ...]]) -> Finding:
    actor, buffer, shape = fault.actor, fault.buffer, shapes.get(fault.buffer)
    in_shape = shape is not None and fault.kind != "out-of-bounds"
    place = element(
        buffer, np.unravel_index(fault.index, shape or ()) if in_shape else [fault.index]
    )
    who, access = _name(actor).capitalize(), f"{actor.verb} {place}"
    evidence = [f"In the lowered kernel:  {actor.statement}"]
    if other := fault.other:
        also = "also " * (other.verb == actor.verb)
        cause = f"{access}, and {_name(other)} {also}{other.verb} it, with nothing to order them"
        evidence += [f"And:  {other.statement}"] * (other.statement != actor.statement)
        move = (
            "Give each thread its own element, or put a barrier between the two accesses."
            if other.block == actor.block
            else "Blocks cannot wait for each other. "
            "Give each its own elements, or use two kernels."
        )
        return Finding("race", "\n".join([f"{who} {cause}.", *evidence, move]))
    kind, cause, move = {
        "out-of-bounds": (
            "out-of-bounds",
            f"{access}, but {buffer} has only {fault.size:,} elements",
            "Check the index, and guard the threads past the end.",
        ),
        "uninitialized-read": (
            "uninitialized-read",
            f"{access} before any thread has written it",
            f"Check that the threads between them fill all of {buffer} first.",
        ),
        "undefined-value": (
            "uninitialized-read",
            f"takes an undefined value from {buffer}, and {actor.verb}",
            "Local memory belongs to one thread, which must write each element before using it.",
        ),
        "input-modified": (
            "input-modified",
            f"{access}, but {buffer} is an input",
            "Write to an output or a scratch buffer.",
        ),
        "divergent-barrier": (
            "race",
            "skips a barrier that others in its block wait at",
            "Move the barrier out of the condition.",
        ),
        "division-by-zero": (
            "division-by-zero",
            "divides an integer by 0",
            "Guard it with T.if_then_else.",
        ),
        "timeout": (
            "timeout",
            f"was still looping after {MAX_TURNS:,} turns",
            "Check that each turn brings the loop closer to its end.",
        ),
    }[fault.kind]
    return Finding(kind, "\n".join([f"{who} {cause}.", *evidence, move]))
