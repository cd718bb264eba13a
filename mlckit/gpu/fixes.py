"""Finds the fix for a race or an unfilled tile by editing the kernel and simulating it again.

A barrier or an atomic is advised only if the edit removed the race and added no other bug.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from mlckit.gpu.instruction_set import INSTRUCTIONS, Argument
from mlckit.gpu.lowered_expressions import ZERO
from mlckit.gpu.records import (
    Address,
    Allocate,
    Barrier,
    Body,
    Const,
    Evaluate,
    For,
    If,
    KernelLaunch,
    Let,
    Op,
    Place,
    Statement,
    Store,
    Var,
    While,
    buffers_read,
    map_bodies,
    names_read,
    roots_of,
    statements_in,
)
from mlckit.gpu.simulator.dataflow import DataFlow
from mlckit.gpu.simulator.machine import ATOMIC_VERB
from mlckit.gpu.simulator.run import Simulator
from mlckit.gpu.simulator.threads import Bug
from mlckit.ir.findings import Finding, Unsupported

_MAX_EDITS = 3  # for one race
_OWN_ELEMENT = "Give each thread its own element"
_COMBINE = f"{_OWN_ELEMENT}, or combine the threads' values with a reduction or an atomic."
_ACROSS_BLOCKS = (
    "Blocks cannot wait for each other. Give each its own elements, or use two kernels."
)


@dataclass(frozen=True)
class _Edit:
    """An edited kernel body, with the advice that tells the student to make the same edit."""

    body: Body
    advice: str
    obstacle: str = ""  # why a simpler edit would not work


@dataclass
class FixFinder:
    """Tries edits to one program on the inputs of one call."""

    prepare: Callable[[], Simulator]  # for the program with no loops unrolled
    simulate: Callable[[Simulator], list[Bug]]
    runs_left: int
    is_tirx: bool

    def with_advice(self, finding: Finding, bug: Bug) -> Finding:
        """Return a bug's finding, with the advice that fixed the bug in a trial run."""
        if bug.kind == "race":
            return replace(finding, advice=self._race_advice(bug))
        if bug.kind == "uninitialized-read" and bug.after_a_return:
            return self._with_return_advice(finding, bug)
        return finding

    @cached_property
    def _baseline(self) -> tuple[Simulator, list[Bug]] | None:
        """The simulator and the bugs of the unedited program, or None if it cannot be tried."""
        if self.runs_left < 2:
            return None
        simulator = self.prepare()
        bugs = self._try(simulator)
        return None if bugs is None else (simulator, bugs)

    def _try(self, simulator: Simulator) -> list[Bug] | None:
        """Return a program's bugs, or None if it is unsupported or the budget is spent."""
        if self.runs_left <= 0:
            return None
        self.runs_left -= 1
        try:
            return self.simulate(simulator)
        except Unsupported:
            return None

    def _with_return_advice(self, finding: Finding, bug: Bug) -> Finding:
        """Blame an uninitialized read on an early return, if removing the return fixes it."""
        if not self._baseline or not (same := _matching(bug, self._baseline[1])):
            return finding
        simulator = self._baseline[0]
        kernel = same.kernel
        launch = next(
            s
            for s in statements_in(simulator.functions["main"].body)
            if isinstance(s, KernelLaunch) and s.kernel == kernel.text
        )
        passed = zip(kernel.params, launch.arguments, strict=True)
        others = {param for param, argument in passed if argument != bug.buffer}
        bugs = self._try(simulator.with_body(kernel, _without_returns(kernel.body, others)))
        if bugs is None or _matching(bug, bugs) or any(f.kind == "out-of-bounds" for f in bugs):
            return finding
        line = next(filter(_is_return, statements_in(kernel.body))).line
        cause = f"The threads that return in line {line} would have written it."
        advice = f"Keep every thread until {bug.buffer} is filled. In place of the return, put "
        advice += "its condition only around the accesses that would be out of bounds."
        return replace(finding, evidence=f"{finding.evidence}\n{cause}", advice=advice)

    def _race_advice(self, bug: Bug) -> str:
        """Return the advice for the edits that end a race, or else general advice."""
        if not (bug.other and bug.actor.line and bug.other.line and self._baseline):
            return _general_advice(bug)
        simulator, known = self._baseline
        race = _matching(bug, known)
        made: list[_Edit] = []
        while race and len(made) < _MAX_EDITS:
            step = self._next_edit(simulator, race, known)
            if not step:
                return _COMBINE if _loses_updates(race, known) else _general_advice(race)
            edit, simulator, race = step
            made.append(edit)
        if race or not made:
            return _general_advice(bug)
        sentences = [*(edit.obstacle for edit in made), *(edit.advice for edit in made)]
        return "\n".join(dict.fromkeys(filter(None, sentences)))

    def _next_edit(
        self, simulator: Simulator, race: Bug, known: list[Bug]
    ) -> tuple[_Edit, Simulator, Bug | None] | None:
        """Find the first edit that ends a race.

        Returns the edit, the edited simulator, and any other race that remains on the same buffer.
        """
        for edit in self._edits(race):
            edited = simulator.with_body(race.kernel, edit.body)
            bugs = self._try(edited)
            if bugs is None or _loses_updates(race, bugs):
                continue
            if not all(_matching(bug, known) or bug.kind == "benign-race" for bug in bugs):
                continue
            left = _matching(race, bugs)
            if left is None or _signature(left) != _signature(race):
                return edit, edited, left
        return None

    def _edits(self, race: Bug) -> Iterator[_Edit]:
        """Yield the edits that might end a race, with the simplest first."""
        body = race.kernel.body
        first, second = race.actors
        if first.at is second.at and (atomic := _as_atomic(first.at)):
            advice = "Several threads add to this element, "
            advice += f"so use T.cuda.atomic_add in line {first.line}."
            yield _Edit(_replaced(body, first.at, atomic), advice)
        if first.block != second.block:
            return
        call = "T.cuda.cta_sync()" if self.is_tirx else 'T.tvm_storage_sync("shared")'
        for_block = Barrier(call, "block")
        placed = list(_barrier_placements(race, for_block))
        yield from placed
        for n, edit in enumerate(placed):
            conditions = [s for s in _path_to(edit.body, for_block) if isinstance(s, If)]
            if not conditions:
                continue
            obstacle = f"{call} would hang inside the condition of line {conditions[-1].line}, "
            obstacle += "which not every thread of the block passes."
            if self.is_tirx:
                for_warp = Evaluate("T.cuda.warp_sync()", Op("cuda.warp_sync"))
                yield replace(list(_barrier_placements(race, for_warp))[n], obstacle=obstacle)
            moved = _hoisted(edit.body, for_block)
            if moved is not None:
                advice = f"{edit.advice} Close the condition before that call, "
                advice += "and open it again after."
                if conditions[-1].otherwise:
                    advice += " The else becomes an if, with the opposite condition."
                if any(isinstance(s, Let | Allocate) for s in conditions[-1].then):
                    advice += "\nGive a variable its first value before the condition, "
                    advice += "if both parts use it."
                yield _Edit(moved, advice, obstacle)


def _loses_updates(race: Bug, bugs: list[Bug]) -> bool:
    """Return whether racing threads update one element and all store the same value.

    This looks like a benign race, but loses updates, as in an unsynchronised counter.
    """
    benign = replace(race, kind="benign-race")
    alike = (bug for bug in bugs if bug.identity == benign.identity)
    return any(DataFlow(bug.kernel).is_update(bug.actor.at) for bug in alike)


def _barrier_placements(race: Bug, barrier: Statement) -> Iterator[_Edit]:
    """Yield an edit for each position at which a barrier would separate a race's accesses."""
    body = race.kernel.body
    first, second = race.actors
    if first.event == second.event:
        if isinstance(first.at, Store) and first.verb != second.verb:
            advice = f"Read into a variable, then call {barrier.text}, and only then write."
            yield _Edit(_with_barrier_inside(body, first.at, barrier), advice)
        return
    before = _path_to(body, first.at)
    after = _path_to(body, second.at)
    common = [one for one, other in zip(before, after, strict=False) if one is other]
    order = list(map(id, statements_in(body)))
    if len(common) < len(after) and order.index(id(first.at)) < order.index(id(second.at)):
        following = after[len(common)]
        earlier, later = _lines(first.at, following)
        advice = f"Put {barrier.text} after line {earlier} and before line {later}"
        if enclosing := before[len(common) : -1]:
            outer = enclosing[0]
            noun = "condition" if isinstance(outer, If) else "loop"
            advice += f", outside the {noun} of line {outer.line}"
        yield _Edit(_replaced(body, following, barrier, following), f"{advice}.")
    for loop in reversed(common):
        if isinstance(loop, For | While):
            earlier, later = _lines(first.at, second.at)
            advice = (
                f"Put {barrier.text} after line {earlier}, before the loop comes round to line "
            )
            advice += f"{later}: as the last statement of the loop of line {loop.line}."
            longer = replace(loop, body=(*loop.body, barrier))
            yield _Edit(_replaced(body, loop, longer), advice)


def _lines(one: Statement, other: Statement) -> tuple[int, int]:
    """Return the lines of two statements in the outermost function in which they differ."""
    pairs = zip(one.lines, other.lines, strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), (one.line, other.line))


def _general_advice(race: Bug) -> str:
    """Return advice for a race that no trial edit fixed."""
    first, second = race.actors
    store = first.at if first.verb == second.verb else None
    loaded = buffers_read(*roots_of(first.at))
    if first.line and isinstance(store, Store) and store.place.memory in loaded:
        return _COMBINE
    adds = _as_atomic(race.actor.at) or ATOMIC_VERB in (first.verb, second.verb)
    if first.block != second.block and first.line and adds:
        advice = "Blocks cannot wait for each other. To add into one element, set it in an "
        return advice + "earlier kernel, and then use T.cuda.atomic_add."
    if first.block != second.block:
        return _ACROSS_BLOCKS
    if first.line and store and first.event == second.event:
        advice = f"{_OWN_ELEMENT}, or let only one of them run line {first.line}. "
        return advice + "If each one's value counts, combine them with a reduction or an atomic."
    return f"{_OWN_ELEMENT}."


def _signature(race: Bug) -> object:
    """Return a value that is equal for two races between the same two source lines."""
    first, second = race.actors
    return first.event == second.event, [(a.at.lines, a.verb) for a in race.actors]


def _matching(bug: Bug, others: list[Bug]) -> Bug | None:
    """Return the first of `others` with the same kind and buffer as a bug, or None."""
    return next((f for f in others if (f.kind, f.buffer) == (bug.kind, bug.buffer)), None)


def _is_return(node: object) -> bool:
    return isinstance(node, Evaluate) and "thread_return" in node.calls


def _path_to(body: Body, target: Statement) -> list[Statement]:
    """Return the statements around `target`, outermost first, and `target`. Empty if absent."""
    for statement in body:
        if statement is target:
            return [target]
        if path := _path_to(statement.children, target):
            return [statement, *path]
    return []


def _replaced(body: Body, target: Statement, *new: Statement) -> Body:
    """Return a body with `target` replaced by the `new` statements.

    The others keep their identity.
    """
    result: list[Statement] = []
    for statement in body:
        if statement is target:
            result += new
        elif _path_to((statement,), target):
            result.append(map_bodies(statement, lambda inner: _replaced(inner, target, *new)))
        else:
            result.append(statement)
    return tuple(result)


def _with_barrier_inside(body: Body, store: Store, barrier: Statement) -> Body:
    """Split a store into computing its value, waiting at a barrier, and writing."""
    value = Var(f"the value for store {id(store)}", store.place.dtype)
    read = Let(store.text, value, store.value, lines=store.lines)
    return _replaced(body, store, read, barrier, replace(store, value=value))


def _as_atomic(store: Statement) -> Statement | None:
    """Rewrite a store such as `S[i] = S[i] + x` as an atomic addition, or return None."""
    if not (isinstance(store, Store) and isinstance(store.value, Op)):
        return None
    terms = [term for term in store.value.args if term != store.place]
    if store.value.name == "Sub" and terms == [store.value.args[1]]:
        terms = [replace(store.value, args=(Const(0, store.place.dtype), *terms))]
    elif store.value.name != "Add":
        return None
    if len(terms) != 1 or len(store.place.steps) > 1:
        return None
    if store.place.memory in buffers_read(terms[0]):
        return None
    arguments = [Argument(store.place.dtype, "shared"), Argument(terms[0].dtype)]
    if INSTRUCTIONS["cuda.atomic_add"].problem(arguments):
        return None
    call = Op("cuda.atomic_add", (Address(store.place), terms[0]), store.place.dtype)
    return Evaluate(store.text, call, lines=store.lines)


def _hoisted(body: Body, barrier: Statement) -> Body | None:
    """Move a barrier, and the loops around it, out of every enclosing `if`.

    All other statements keep their conditions. Returns None if a loop's bounds are not constant.
    """
    while conditions := [s for s in _path_to(body, barrier) if isinstance(s, If)]:
        innermost = conditions[-1]
        if innermost.otherwise:
            opposite = Op("Not", (innermost.test,), "bool")
            second = replace(innermost, test=opposite, then=innermost.otherwise, otherwise=())
            body = _replaced(body, innermost, replace(innermost, otherwise=()), second)
        elif all(map(_has_constant_bounds, _path_to(innermost.then, barrier)[:-1])):
            body = _replaced(body, innermost, *_split_condition(innermost.then, innermost, barrier))
        else:
            return None
    return body


def _split_condition(body: Body, condition: If, barrier: Statement) -> Body:
    """Wrap a body's statements in `condition`, except the barrier and the loops around it."""
    result: list[Statement] = []
    for waits, group in groupby(body, lambda statement: bool(_path_to((statement,), barrier))):
        if not waits:
            result.append(replace(condition, then=tuple(group)))
        elif (statement := next(group)) is barrier:
            result.append(barrier)
        else:
            result.append(map_bodies(statement, lambda b: _split_condition(b, condition, barrier)))
    return tuple(result)


def _has_constant_bounds(loop: Statement) -> bool:
    return isinstance(loop, For) and not names_read(*roots_of(loop))


def _without_returns(body: Body, skipped: set[str]) -> Body:
    """Remove a kernel's early returns, and its loads and stores of the `skipped` buffers.

    The returns guard those accesses, which would otherwise go out of bounds.
    """

    def edit(node: Any) -> Any:
        if _is_return(node):
            return Evaluate(node.text, ZERO)
        match node:
            case Store() if node.place.memory in skipped:
                return Evaluate(node.text, edit(node.value))
            case Store():
                return replace(node, value=edit(node.value))
            case Place() if node.memory in skipped:
                return Const(0, node.dtype)
            case tuple():
                return tuple(map(edit, node))
            case Statement() | Op() | Place():
                return replace(node, **{f.name: edit(getattr(node, f.name)) for f in fields(node)})
        return node

    return tuple(map(edit, body))
