"""Makes a function that replays another's memory events, and so tests a call without making it.

It errs only on the side of caution. If it returns 0, then at these sizes, and with these index
inputs, each index is in bounds, no element is read before it is written, each output is written,
and no two iterations race. Otherwise the sanitizer has to decide.

Each test is a loop nest of its own, over the events of one buffer. A loop that only repeats the
same events is cut to one iteration, so a matmul's dry run takes about n² steps, and not n³. To cut
more loops, a test may assume that an access happens even where a condition would skip it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import tvm
import tvm_ffi
from tvm import tirx

from mlckit.ir.events import Event, Events, Loop, same_element, without_wrapping
from mlckit.ir.nodes import (
    DIVISIONS,
    Node,
    constant,
    is_among,
    key,
    keys,
    loads,
    substitute,
    variables,
)
from mlckit.ir.program import Module
from mlckit.ir.rewriter import (
    Code,
    any_of,
    as_int64,
    equals,
    is_out_of_bounds,
    leave,
    load,
    new_module,
    sequence,
    serial_loop,
    store,
    when,
)
from mlckit.ir.signature import buffer_params, size_variables

_FAIL = [leave(1)]


@dataclass(frozen=True)
class DryRun:
    """A function that returns 0 if a call is safe.

    `module` takes a flag, the values of `sizes`, the arguments at `inputs`, and two scratch arrays.
    The flag says that these sizes have passed before, so that only the tests on data are needed.
    The scratch arrays hold int64 zeros, and are as long as the largest of `lengths`.
    """

    module: Module
    sizes: tuple[Node, ...]
    inputs: tuple[int, ...]  # the positions of the inputs that decide which elements are touched
    lengths: tuple[Node, ...]
    data_needs_arrays: bool  # if not, a repeat can be given empty ones


def make_dry_run(found: Events, given: int) -> DryRun | None:
    """Build the dry run for calls with `given` arguments. Returns None if nothing needs testing."""
    initialised = keys(list(found.func.params)[:given])
    scratch = [event.buffer for event in found.events if event.kind == "allocate"]
    tests = _DryRunBuilder()
    parts = [[test] for test in tests.claims([e for e in found.events if e.kind == "claim"])]
    for buffer in buffer_params(found.func) + scratch:
        if key(buffer) in found.escaped:
            continue
        events = [e for e in found.events if e.kind != "claim" and e.buffer.same_as(buffer)]
        parts.append(tests.races(events))
        if key(buffer) not in initialised:
            parts.append(tests.initialisation(buffer, events))
    return tests.finish(found.func, parts) if any(parts) else None


class _DryRunBuilder:
    """Generates the tests. They record when each element was last written, and first read."""

    def __init__(self) -> None:
        length = tirx.Var("length", "int64")
        self._written = tirx.decl_buffer([length], "int64", "written", layout=None)
        self._read = tirx.decl_buffer([length], "int64", "read", layout=None)
        self._times = tirx.decl_buffer([2], "int64", "times", scope="local", layout=None)
        self._now = load(self._times, 0)
        self._loop_began = load(self._times, 1)
        self._tick = store(self._times, self._now + 1, 0)
        self._lengths: dict[int, Node] = {}  # by the buffer

    def finish(self, func: Node, parts: Sequence[Code]) -> DryRun:
        """Join the tests into a function. Those that read no input are skipped on a repeat."""
        is_repeat = tirx.Var("is_repeat", "int32")
        code = [tirx.AllocBuffer(self._times), store(self._times, as_int64(0), 0)]
        inputs: set[int] = set()
        data_needs_arrays = False
        for part in filter(None, parts):
            sources = {key(each.source) for each in loads(part)}
            read = {n for n, param in enumerate(func.params) if key(param) in sources}
            code += part if read else when(tirx.EQ(is_repeat, 0), part)
            inputs |= read
            data_needs_arrays |= bool(read) and key(self._written) in sources
        body = sequence([*code, leave()])
        arrays = [*(func.params[n] for n in sorted(inputs)), self._written, self._read]
        used = variables([body, *(array.shape for array in arrays)])
        sizes = [size for size in size_variables(func) if key(size) in used]
        module = tirx.transform.ConvertSSA()(new_module([is_repeat, *sizes, *arrays], body))
        lengths = tuple(map(tvm.sym.Analyzer().simplify, self._lengths.values()))
        return DryRun(module, tuple(sizes), tuple(sorted(inputs)), lengths, data_needs_arrays)

    def claims(self, claims: Sequence[Event]) -> Code:
        """Return code that tests each claim, under the conditions that share a variable with it."""
        code: Code = []
        for claim in claims:
            concerned = variables(claim.terms[0])
            conditions = (each for each in claim.conditions if variables(each) & concerned)
            event = replace(claim, conditions=tuple(conditions))
            for test in _in_loops([event], _variables_of([event]), _test_claim):
                if not is_among(test, code):
                    code.append(test)
        return code

    def initialisation(self, buffer: Node, events: Sequence[Event]) -> Code:
        """Return code that tests that reads follow writes, and that an output is complete."""
        allocation = next((event for event in events if event.kind == "allocate"), None)
        branches = allocation.branches if allocation else ()
        updates = {after for before, after in pairwise(events) if _is_update(before, after)}
        writes = [e for e in events if e.kind == "write" and e.branches == branches]
        writes = [event for event in writes if event not in updates]
        guards = [condition for event in writes for condition in event.conditions]
        replayed = []
        for event in events:
            if event.kind == "read":
                replayed.append(_with_fewer_conditions(event, keep=guards))
            elif event.kind == "allocate":
                replayed.append(replace(event, conditions=()))
            elif event in writes:
                replayed.append(event)

        # If a loop reads the same elements each time, its first iteration is the hardest test.
        # That does not hold for a buffer which each iteration allocates anew.
        reads = [event for event in replayed if event.kind == "read"]
        reading = {key(loop.var) for event in reads for loop in event.loops}
        if allocation:
            reading -= {key(loop.var) for loop in allocation.loops}
        needed = _variables_of([*reads, *(replace(event, conditions=()) for event in writes)])
        needed |= _variables_of(writes) - reading

        def test(event: Event) -> Code:
            if event.kind == "allocate":
                return [self._tick]
            if event.kind == "write":
                return self._at(event, lambda at: [store(self._written, self._now, at)])
            return self._at(event, self._require_written)

        if allocation:
            return _in_loops(replayed, needed, test) if reads else []
        at = tirx.Var("at", "int64")
        sweep = serial_loop(at, as_int64(0), self._length(buffer), self._require_written(at))
        return [self._tick, *_in_loops(replayed, needed, test), sweep]

    def races(self, events: Sequence[Event]) -> Code:
        """Return code that tests each concurrent loop that shares and writes the buffer."""
        private = [loop for event in events if event.kind == "allocate" for loop in event.loops]
        loops = (loop for event in events if event.kind == "write" for loop in event.loops)
        code: Code = []
        for loop in dict.fromkeys(loops):
            inside = [event for event in events if loop in event.loops]
            if loop.is_concurrent and loop not in private and not _are_disjoint(loop, inside):
                code += self._race_test(loop, list(map(_with_fewer_conditions, inside)))
        return code

    def _race_test(self, concurrent: Loop, events: Sequence[Event]) -> Code:
        def by_another_iteration(time: Node) -> Node:
            return tirx.And(time > self._loop_began, time < self._now)

        def on_write(at: Node) -> Code:
            times = [load(self._written, at), load(self._read, at)]
            races = any_of(list(map(by_another_iteration, times)))
            return [*when(races, _FAIL), store(self._written, self._now, at)]

        def on_read(at: Node) -> Code:
            is_first = load(self._read, at) <= self._loop_began
            code = when(by_another_iteration(load(self._written, at)), _FAIL)
            return code + when(is_first, [store(self._read, self._now, at)])

        def around(loop: Loop, body: Code) -> tuple[Code, Code]:
            if loop is not concurrent:
                return [], body
            return [store(self._times, self._now, 1)], [self._tick, *body]

        return _in_loops(
            events,
            _variables_of(events) | {key(concurrent.var)},
            lambda event: self._at(event, on_write if event.kind == "write" else on_read),
            around,
        )

    def _require_written(self, at: Node) -> Code:
        return when(tirx.NE(load(self._written, at), self._now), _FAIL)

    def _length(self, buffer: Node) -> Node:
        length = math.prod(map(as_int64, buffer.shape), start=as_int64(1))
        return self._lengths.setdefault(key(buffer), length)

    def _at(self, event: Event, test: Callable[[Node], Code]) -> Code:
        """Apply a test at an access's flat index, or fail if that is outside the buffer."""
        flat = as_int64(0)
        for index, size in zip(event.terms, event.buffer.shape, strict=True):
            flat = flat * as_int64(size) + as_int64(_made_safe(index))
        at = tirx.Var("at", "int64")
        is_inside = tirx.And(at >= 0, at < self._length(event.buffer))
        return [tirx.Bind(at, flat), *when(is_inside, test(at), _FAIL)]


def _test_claim(claim: Event) -> Code:
    return when(_made_safe(claim.terms[0]), [], _FAIL)


def _in_loops(
    events: Sequence[Event],
    needed: set[int],
    test: Callable[[Event], Code],
    around: Callable[[Loop, Code], tuple[Code, Code]] = lambda _, body: ([], body),
    depth: int = 0,
) -> Code:
    """Wrap each event's test in its loops. A loop whose variable is not `needed` runs only once."""
    code: Code = []
    for loops, group in groupby(events, lambda event: event.loops[depth : depth + 1]):
        if not loops:
            for event in group:
                body = test(event)
                for condition in reversed(event.conditions):
                    body = when(_made_safe(condition), body)
                code += body
            continue
        (loop,) = loops
        before, body = around(loop, _in_loops(list(group), needed, test, around, depth + 1))
        extent = _made_safe(loop.extent)
        if key(loop.var) not in needed:
            extent = tirx.min(extent, 1)
        code += [*before, serial_loop(loop.var, _made_safe(loop.start), extent, body, loop.step)]
    return code


def _variables_of(events: Sequence[Event]) -> set[int]:
    """Return the variables in the events' indices and conditions, and in their loops' ranges."""
    ranges = [[loop.start, loop.extent] for event in events for loop in event.loops]
    return variables([*ranges, *([*event.terms, *event.conditions] for event in events)])


def _with_fewer_conditions(event: Event, keep: Sequence[Node] = ()) -> Event:
    """Drop an event's conditions on serial loops that do not appear in its indices."""
    serial = {key(loop.var) for loop in event.loops if not loop.is_concurrent}
    idle = serial - variables(event.terms)
    kept = (each for each in event.conditions if is_among(each, keep) or not variables(each) & idle)
    return replace(event, conditions=tuple(kept))


def _is_update(read: Event, write: Event) -> bool:
    """Return whether a write follows a read of the same element, and so initialises nothing."""
    is_pair = read.kind == "read" and write.kind == "write" and read.loops == write.loops
    same_conditions = list(map(key, read.conditions)) == list(map(key, write.conditions))
    return is_pair and same_conditions and same_element(read, write)


def _are_disjoint(loop: Loop, accesses: Sequence[Event]) -> bool:
    """Return whether different iterations of `loop` provably access different elements.

    They do if all the accesses share one index that moves with this loop, and with no loop inside
    it.
    """
    inner = {key(each.var) for e in accesses for each in e.loops[e.loops.index(loop) + 1 :]}
    for indices in zip(*(event.terms for event in accesses), strict=True):
        first = indices[0]
        is_shared = all(tvm_ffi.structural_equal(first, other) for other in indices)
        if is_shared and not variables(first) & inner and not loads(first):
            first = without_wrapping(first, variables(first))
            step = substitute(first, {key(loop.var): loop.var + 1}) - first
            if constant(tvm.sym.Analyzer().simplify(step)):
                return True
    return False


def _made_safe(expr: Node) -> Node:
    """Guard the loads and divisions in `expr`, so that evaluating it cannot crash.

    Wherever a guard changes the value, a claim fails too.
    """

    def safe_load(node: Node) -> Node:
        is_outside = is_out_of_bounds(node.indices, node.source.shape)
        return tirx.if_then_else(is_outside, tirx.const(0, node.ty.dtype), node)

    def safe_division(node: Node) -> Node:
        if constant(node.b) or "int" not in str(node.ty):
            return node
        traps = tirx.Or(equals(node.b, 0), equals(node.b, -1))
        return type(node)(node.a, tirx.if_then_else(traps, tirx.const(1, node.ty.dtype), node.b))

    return tvm_ffi.structural_map(
        expr, [(tvm.ir.TensorLoad, safe_load), (DIVISIONS, safe_division)]
    )
