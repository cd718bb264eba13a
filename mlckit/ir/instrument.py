"""Adds the sanitizer's tests to a function: bounds, initialisation, races and division.

A clock ticks at each allocation, and at each iteration of a parallel or vectorized loop. Shadow
memory records when every element was last written and read. A time before its buffer's allocation
means "never". A time after a concurrent loop began, but before its current iteration began, belongs
to another iteration, and that is a race. The iterations run one after another, so a race is
detected without having to happen.
"""

from dataclasses import dataclass, field

import tvm
from tvm import tirx

from mlckit.ir.nest import LOOP_KINDS
from mlckit.ir.nodes import Node, constant, find, key, keys, loads
from mlckit.ir.program import Module
from mlckit.ir.records import Array, Param
from mlckit.ir.rewriter import (
    CONCURRENT_KINDS,
    Access,
    Code,
    Rewriter,
    any_of,
    as_int64,
    can_overflow,
    equals,
    is_out_of_bounds,
    leave,
    load,
    store,
    when,
)
from mlckit.ir.signature import parameters, shape_of, written_buffers
from mlckit.ir.uses import can_hide_unread_inputs

MAX_OPEN_ITERATIONS = 200_000_000  # in one run of a `while` loop, or of one whose extent is data
EXCUSED = 1  # positions in the log: see `Sanitized`
PROGRESS = slice(2, 4)
_START = 1  # the time at which the inputs were written


@dataclass(frozen=True)
class Index:
    """An index expression, as a finding quotes it."""

    text: str
    loops: tuple[str, ...]  # those that it depends on


@dataclass(frozen=True)
class TestSite:
    """One test in the instrumented function.

    Its row in the log starts at `offset`, and holds a time, then the indices, then the values of
    the loops.
    """

    kind: str
    block: str
    statement: str
    loops: tuple[str, ...]
    offset: int
    name: str = ""  # of the buffer or the axis
    shape: tuple[int | str, ...] = ()
    verb: str = ""
    other_verb: str = ""  # in a race, what the other iteration did
    indices: tuple[Index, ...] = ()
    # Position in `loops` -> the loop's kind, and where the log keeps its value at the watched time.
    concurrent: dict[int, tuple[str, int]] = field(default_factory=dict)

    def read(self, log: Array) -> tuple[int, list[int], list[int]]:
        """Return the first failure's time (0 if there was none), indices and loop values."""
        row = log[self.offset : self.offset + 1 + len(self.indices) + len(self.loops)].tolist()
        return row[0], row[1 : 1 + len(self.indices)], row[1 + len(self.indices) :]


@dataclass(frozen=True)
class Sanitized:
    """An instrumented function. `module` takes the original arguments, then `extra`, then the log.

    Put a time in `log[0]` to learn which iterations of the concurrent loops were running then.
    `log[EXCUSED]` becomes 1 if a store would have raced, had it changed the value. During a run,
    `log[PROGRESS]` holds recent counts of the statements executed, if progress was asked for.
    """

    module: Module
    extra: tuple[Param, ...]
    log_size: int
    sites: tuple[TestSite, ...]
    write_times: dict[int, int]  # a parameter's position -> that of its write times in `extra`
    read_marks: dict[int, int]  # the same for an input's marks, which are 1 where it was read


def add_tests(module: Module, inputs: int, indices_only: bool, with_progress: bool) -> Sanitized:
    """Instrument `main`, whose first `inputs` parameters must not be written. Raises Unsupported.

    `indices_only` leaves out the tests that depend on the order of execution.
    """
    return _Instrumenter(module, inputs, indices_only, with_progress).run()


@dataclass(frozen=True)
class _ConcurrentLoop:
    """A parallel or vectorized loop, with the times at which it and its iteration began."""

    began: Node
    iteration_began: Node
    slot: int
    writes: set[int]


@dataclass(frozen=True)
class _Shadow:
    """A buffer's shadow memory: when each element was last written and read."""

    written: Node
    read: Node
    allocated: Node
    depth: int  # loops outside the allocation have a buffer each, so they cannot race on it


class _Instrumenter(Rewriter):
    """Fills in the rewriter's hooks with the sanitizer's tests."""

    def __init__(
        self, module: Module, inputs: int, indices_only: bool, with_progress: bool
    ) -> None:
        super().__init__(module)
        self.inputs = keys(list(self.func.params)[:inputs])
        self.indices_only = indices_only
        self.log = tirx.decl_buffer([tirx.Var("size", "int64")], "int64", "log", layout=None)
        self.with_progress = with_progress
        self.marks_reads = bool(inputs) and can_hide_unread_inputs(module)
        self.log_size = PROGRESS.stop
        self.read_marks: dict[int, Node] = {}
        self.counters = tirx.decl_buffer([3], "int64", "counters", scope="local", layout=None)
        self.clock = load(self.counters, 0)
        self.open_iterations = load(self.counters, 1)
        self.sites: list[TestSite] = []
        self.shadows: dict[int, _Shadow] = {}
        self.concurrent: dict[int, _ConcurrentLoop] = {}
        self.open_loop: tuple[int, str] | None = None
        self.copied_from: list[Node] | None = None
        self.changes_value: Node = tirx.const(True)

    def run(self) -> Sanitized:
        written = written_buffers(self.func)
        write_times = {}
        for position, param in enumerate(self.func.params):
            needs_times = key(param) in written or position >= len(self.inputs)
            if tirx.is_buffer_var(param) and needs_times and not self.indices_only:
                write_times[position] = len(self.extra)
                self.shadow(param, as_int64(_START))
        read_marks = {}
        for position, param in enumerate(self.func.params):
            if tirx.is_buffer_var(param) and key(param) in self.inputs and self.marks_reads:
                read_marks[position] = len(self.extra)
                self.read_marks[key(param)] = self.new_buffer(param.shape, "uint8", "was_read")
        code = [tirx.AllocBuffer(self.counters)]
        code += [store(self.counters, as_int64(start), n) for n, start in enumerate([_START, 0, 0])]
        code += self.statement(self.func.body)
        self.extra.append(self.log)
        module = self.finish(code)
        extra = parameters(module)[len(self.func.params) : -1]
        return Sanitized(module, extra, self.log_size, tuple(self.sites), write_times, read_marks)

    def shadow(self, buffer: Node, allocated: Node) -> None:
        """Add two arrays that record when each element of a buffer was last written and read.

        `allocated` is the time at which the buffer was allocated.
        """
        written, read = (self.new_buffer(buffer.shape, "int64", name) for name in "wr")
        self.shadows[key(buffer)] = _Shadow(written, read, allocated, len(self.loops))

    def tick(self, name: str) -> tuple[Node, Code]:
        """Return a variable that holds the next time, and the code that advances the clock."""
        now = tirx.Var(name, "int64")
        return now, [tirx.Bind(now, self.clock + 1), store(self.counters, now, 0)]

    def report(self, kind: str, values: list[Node], time: Node = 1, **details: Node) -> Code:
        """Register a new test, and return the code that logs its first failure."""
        row = [time, *values, *(loop.loop_var for loop in self.loops)]
        names = tuple(str(loop.loop_var.name) for loop in self.loops)
        offset = self.log_size
        self.log_size += len(row)
        details.setdefault("statement", self.statement_text)
        self.sites.append(TestSite(kind, self.block, loops=names, offset=offset, **details))
        writes = [store(self.log, as_int64(value), offset + n) for n, value in enumerate(row)]
        return when(equals(load(self.log, offset), 0), writes)

    def report_access(self, kind: str, access: Access, verb: str, **details: Node) -> Code:
        buffer = access.buffer
        indices = tuple(map(self.index, access.written_as))
        details |= {"name": str(buffer.name), "shape": shape_of(buffer), "indices": indices}
        return self.report(kind, access.indices, verb=verb, **details)

    def index(self, expr: Node) -> Index:
        sources = self.depends.of(expr)
        loops = (str(loop.loop_var.name) for loop in self.loops if key(loop.loop_var) in sources)
        return Index(self.print(expr), tuple(loops))

    def bounds(self, access: Access | None, verb: str) -> Code:
        """Return the code that stops the run if an access is out of bounds."""
        if access is None:
            return []
        outside = is_out_of_bounds(access.indices, access.buffer.shape)
        failure = [*self.report_access("out-of-bounds", access, verb), leave()]
        return when(outside, failure) + self.bounds(access.parent, verb)

    def racing_loops(self, access: Access) -> dict[int, _ConcurrentLoop]:
        """Return the enclosing concurrent loops that share and write this buffer, by depth."""
        shadow = self.shadows[key(access.buffer)]
        loops = list(enumerate(self.loops))[shadow.depth :]
        inside = [(n, self.concurrent.get(key(loop))) for n, loop in loops]
        return {n: state for n, state in inside if state and key(access.buffer) in state.writes}

    def by_other_iteration(self, access: Access, time: Node) -> Node:
        """Return the condition that `time` was in another iteration of such a loop."""
        racing_loops = self.racing_loops(access).values()
        return any_of(
            [tirx.And(time >= state.began, time < state.iteration_began) for state in racing_loops]
        )

    def race(self, access: Access, verb: str, other_verb: str, time: Node) -> Code:
        """Return the code that logs a race with the element's earlier access at `time`."""
        racing_loops = self.racing_loops(access)
        if not racing_loops:
            return []
        loops = {
            n: (LOOP_KINDS[self.loops[n].kind], state.slot) for n, state in racing_loops.items()
        }
        details = {"time": time, "other_verb": other_verb, "concurrent": loops}
        failure = self.report_access("race", access, verb, **details)
        return when(self.by_other_iteration(access, time), failure)

    def on_read(self, access: Access) -> Code:
        code = self.bounds(access, "reads")
        access = access.root
        if (marks := self.read_marks.get(key(access.buffer))) is not None:
            code.append(store(marks, tirx.const(1, "uint8"), *access.indices))
        shadow = self.shadows.get(key(access.buffer))
        if shadow is None:
            return code
        written = load(shadow.written, *access.indices)
        if self.copied_from is not None:
            self.copied_from.append(written < shadow.allocated)
        else:
            empty = self.report_access("uninitialized-read", access, "reads")
            code += when(written < shadow.allocated, empty)
        code += self.race(access, "reads", "writes", written)
        if self.racing_loops(access):
            # Keep another iteration's read: it conflicts with any write that this one would.
            earlier = self.by_other_iteration(access, load(shadow.read, *access.indices))
            code += when(earlier, [], [store(shadow.read, self.clock, *access.indices)])
        return code

    def on_write(self, access: Access) -> Code:
        code = self.bounds(access, "writes")
        access = access.root
        if self.indices_only:
            return code
        shadow = self.shadows[key(access.buffer)]
        if key(access.buffer) in self.inputs:
            code += self.report_access("input-modified", access, "writes")
        written = load(shadow.written, *access.indices)
        read = load(shadow.read, *access.indices)
        races = self.race(access, "writes", "writes", written)
        races += self.race(access, "writes", "reads", read)
        if races:
            would_race = any_of([self.by_other_iteration(access, time) for time in (written, read)])
            excuse = when(would_race, [store(self.log, as_int64(1), EXCUSED)])
            code += when(self.changes_value, races, excuse)
        time = tirx.Select(any_of(self.copied_from or []), as_int64(0), self.clock)
        return [*code, store(shadow.written, time, *access.indices)]

    def store_statement(self, stmt: Node) -> Code:
        value = stmt.value
        target = self.access(stmt.buffer, stmt.indices).root.buffer
        to_scratch = key(target) not in keys(self.func.params)
        if to_scratch and value.ty.is_scalar():
            # A cache stage may copy more than is used: the copy then counts as uninitialised too.
            if isinstance(value, tvm.ir.TensorLoad) and len(loads(stmt)) == 1:
                self.copied_from = []
            # And several iterations may each fill it with the same values, in any order.
            self.changes_value = self.value(tirx.NE(load(stmt.buffer, *stmt.indices), value))
        code = super().store_statement(stmt)
        self.copied_from = None
        self.changes_value = tirx.const(True)
        if self.with_progress:
            code.append(store(self.counters, load(self.counters, 2) + 1, 2))
        return code

    def on_divide(self, dividend: Node, divisor: Node, written_as: Node) -> Code:
        failure = self.report("division-by-zero", [divisor], indices=(self.index(written_as),))
        traps = equals(divisor, 0)
        if can_overflow(divisor):
            lowest = tirx.EQ(dividend, tirx.min_value(dividend.ty.dtype))
            traps = tirx.Or(traps, tirx.And(lowest, equals(divisor, -1)))
        return when(traps, [*failure, leave()])

    def on_allocate(self, buffer: Node) -> Code:
        if self.indices_only:
            return []
        allocated, code = self.tick("allocated")
        self.shadow(buffer, allocated)
        return code

    def on_axis(self, axis: Node, binding: Node) -> Code:
        start = constant(axis.dom.min)
        extent = constant(axis.dom.extent)
        if start is None or extent is None:
            return []
        details = {"name": str(axis.var.name), "shape": (start, start + extent)}
        failure = self.report("axis-extent", [axis.var], indices=(self.index(binding),), **details)
        return when(
            tirx.Or(as_int64(axis.var) < start, as_int64(axis.var) >= start + extent), failure
        )

    def statement(self, stmt: Node) -> Code:
        code = super().statement(stmt)
        if self.open_loop and self.open_loop[0] == key(stmt):
            self.open_loop = None
        return code

    def on_loop(self, loop: Node) -> tuple[Code, Code]:
        before: Code = []
        each_iteration: Code = []
        if not self.open_loop and (isinstance(loop, tirx.While) or self.follows_data(loop)):
            self.open_loop = key(loop), self.statement_text
            before.append(store(self.counters, as_int64(0), 1))
        if self.open_loop:
            failure = [*self.report("timeout", [], statement=self.open_loop[1]), leave()]
            each_iteration += [store(self.counters, self.open_iterations + 1, 1)]
            each_iteration += when(self.open_iterations > MAX_OPEN_ITERATIONS, failure)
        if isinstance(loop, tirx.For) and loop.kind in CONCURRENT_KINDS:
            began, start = self.tick("began")
            iteration_began, tick = self.tick("iteration_began")
            before += start
            slot = self.log_size
            self.log_size += 1
            writes = written_buffers(self.func, within=loop.body)
            self.concurrent[key(loop)] = _ConcurrentLoop(began, iteration_began, slot, writes)
            remember = [store(self.log, as_int64(loop.loop_var), slot)]
            each_iteration += tick + when(iteration_began <= load(self.log, 0), remember)
        if self.with_progress and find(loop.body, tirx.For):
            # LLVM would move a store to a fixed place out of the loop, so the place varies.
            count = load(self.counters, 2)
            each_iteration.append(store(self.log, count, PROGRESS.start + (count & 1)))
        return before, each_iteration

    def follows_data(self, loop: Node) -> bool:
        """Return whether a loop's extent is read from memory, and so has no bound."""
        if constant(loop.extent) is not None:
            return False
        return bool(self.depends.of(loop.extent) & set(self.storage))
