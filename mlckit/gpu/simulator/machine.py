"""The state of one running function, and the checks on each of its memory accesses.

The Machine runs one batch of blocks at a time. Time is counted in events, which number the
statements that have run. Reading an unwritten local value is not yet a bug. It taints the result,
and the bug is reported only when a tainted value is stored, branched on or used as an index.
"""

import math
import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mlckit.gpu.records import (
    WARP,
    Allocate,
    Declare,
    Function,
    Place,
    Statement,
    bytes_of,
    position,
)
from mlckit.gpu.simulator.memory import (
    ATOMIC,
    EVENTS,
    Copy,
    Fragments,
    Memory,
    Pattern,
    Registers,
    threads_in,
)
from mlckit.gpu.simulator.threads import (
    WIDEST_ACCESS,
    Actor,
    Batch,
    Bug,
    LaunchShape,
    Mask,
    StopSimulation,
    Vector,
)
from mlckit.ir.records import Array

Value = Any  # one number for all threads, or an array whose last axis is the thread

MAX_ITERATIONS = 300_000  # of loops whose end depends on the data
RUNS, CONTINUE, BREAK, EXIT = range(4)  # a thread's state; later ones skip more
# The orders in which threads can make their atomic updates:
BY_NUMBER = "in order of thread number"
REVERSED = "in reverse order"
SHUFFLED = "in a mixed order"
ATOMIC_VERB = "atomically updates"
_VERBS = ("reads", "writes", ATOMIC_VERB)  # indexed by READ, WRITE and ATOMIC
_CACHED_BYTES = 2**28
_LOADS_KEPT = 256


class Pointer(NamedTuple):
    """An address at run time: `place.steps` at `start + offset` in the place's buffer."""

    place: Place
    start: Value  # the part that differs between threads
    offset: int


class Machine:
    """The threads, variables and memories of one running function. It appends to a list of bugs."""

    def __init__(self, function: Function, bugs: list[Bug], order: str = BY_NUMBER) -> None:
        self.function = function
        self.bugs = bugs
        self.memories: dict[str, Memory] = {}
        self.registers: dict[str, Registers] = {}
        self.fragments: dict[str, Fragments] = {}
        self.variables: dict[str, Value] = {}
        # The threads for which the expression so far used an undefined local value, and its buffer.
        self.taint: tuple[Array, str] | None = None
        self.tainted_variables: dict[str, tuple[Array, str] | None] = {}
        self.iterations = 0
        self.open_loops = 0  # around the running statement, whose end depends on the data
        self.order = order
        self.polls: dict[int, tuple[bytes, int]] = {}  # by statement: its last result, and repeats
        self.begin_launch(None)
        self.begin(Batch(LaunchShape((1, 1, 1), (1, 1, 1)), range(1)))

    def begin_launch(self, observer: "Observer | None") -> None:
        """Reset the trace and the counts for a new launch."""
        self.observer = observer
        self.trace = [Statement("")]  # the statements run so far; an event is an index into this
        self.counts = defaultdict[tuple[str, str, str], list[int]](lambda: [0, 0, 0, 0])
        self.tensor_products = 0
        self.fences: list[int] = []  # the event of each fence
        self.signals: list[int] = []  # the events of atomics whose result was used

    def begin(self, batch: Batch) -> None:
        """Reset the per-thread state to run a new batch of blocks."""
        self.batch = batch
        self.mask = batch.everyone
        self.variables |= batch.indices
        self.fixed: dict[int, Value] = {}  # cached values that depend only on the thread
        self.cache: dict[object, Any] = {}
        self.loaded: dict[object, Any] = {}  # cached loads since the last store or barrier
        self.exit_state = np.full(batch.size, RUNS)
        self.barriers_passed: list[int] = []  # the event of each block barrier
        self.copies: list[Copy] = []
        self.committed = np.zeros(batch.size, int)  # groups of copies, by thread
        if self.observer:
            self.observer.on_batch(self.function, batch)

    @property
    def event(self) -> int:
        """The number of the running statement in the trace."""
        return len(self.trace) - 1

    def wide(self, value: Value, lanes: int = 0) -> Array:
        """Broadcast a value to the shape (threads,), or to (lanes, threads) if `lanes` is given."""
        return np.broadcast_to(value, (lanes, self.batch.size) if lanes else self.batch.size)

    def running(self) -> Array:
        """Return a mask of the threads that exist and have not returned."""
        return np.asarray(self.batch.everyone.active & (self.exit_state != EXIT))

    def leave(self, how: int) -> None:
        """Deactivate the active threads for a `continue`, a `break` or a return."""
        self.exit_state[self.mask.active] = how
        self.resume(self.mask)

    def resume(self, outer: Mask, back_from: int = RUNS) -> None:
        """Reactivate the threads of `outer`, except those whose exit reaches past `back_from`."""
        self.mask = outer
        self.exit_state[outer.active & (self.exit_state <= back_from)] = RUNS
        self.mask = self.narrow(self.exit_state == RUNS, True)

    def remember(self, key: object, value: Any) -> Any:
        """Store a value in the batch's cache, which is emptied when it grows too large."""
        if len(self.cache) * self.batch.size * 64 > _CACHED_BYTES or len(self.cache) > 4096:
            self.cache.clear()
        self.cache[key] = value
        return value

    def narrow(self, test: Array, holds: bool) -> Mask:
        """Return the mask of the active threads for which `test` equals `holds`."""
        active = self.mask.active & (test if holds else ~test)
        key = active.tobytes()  # equal masks must be one object, since patterns are kept by mask
        mask: Mask = self.cache.get(key) or self.remember(key, Mask(active))
        return mask

    @contextmanager
    def only(self, threads: Array) -> Iterator[None]:
        """Deactivate all threads except these for the duration of a `with` block."""
        outer = self.mask
        self.mask = self.narrow(threads, True)
        yield
        self.mask = outer

    def report(self, kind: str, column: Value, verb: str = "", **details: Any) -> None:
        """Record a bug by the thread in `column`, at the running statement."""
        actor = self._actor(self.batch.first + column, verb, self.event)
        self._record(kind, actor, after_a_return=EXIT in self.exit_state, **details)

    def stop(self, kind: str, column: Value, verb: str = "", **details: Any) -> StopSimulation:
        """Record a bug that ends the run, and return the exception to raise."""
        self.report(kind, column, verb, **details)
        return StopSimulation()

    def forbid(self, threads: Value, kind: str, verb: str = "", **details: Any) -> None:
        """End the run with a bug if any of these threads is active. The first is blamed.

        A detail may be an array with a value for each thread.
        """
        threads = threads & self.mask.active
        if threads.any():
            column = threads.argmax()
            own = {name: v[column].item() if np.ndim(v) else v for name, v in details.items()}
            raise self.stop(kind, column, verb, **own)

    def _actor(self, number: int, verb: str, event: int) -> Actor:
        """Describe a thread, given by its number in the grid, at one event."""
        shape = self.batch.shape
        block, thread = divmod(int(number), shape.slots)
        name = f"thread {position(thread, shape.block)} of block {position(block, shape.grid)}"
        phase = bisect_left(self.barriers_passed, event)
        return Actor(name, block, thread, verb, self.trace[event], event, phase)

    def _record(self, kind: str, actor: Actor, **details: Any) -> None:
        """Add a bug to the list, unless an equivalent one is there already."""
        bug = Bug(kind, self.function, actor, **details)
        if all(old.identity != bug.identity for old in self.bugs):
            self.bugs.append(bug)
            if self.observer and bug.kind != "benign-race":
                self.observer.on_bug(bug)

    def count_iteration(self) -> None:
        """Count an iteration of an open-ended loop, and stop the run if there are too many."""
        self.iterations += 1
        if self.iterations > MAX_ITERATIONS:
            raise self.stop("timeout", self.mask.columns[0])

    def add_taint(self, threads: Array, buffer: str) -> None:
        """Mark the current expression as undefined in some threads, because it read `buffer`."""
        threads = (threads if threads.ndim == 1 else threads.any(axis=0)) & self.mask.active
        if threads.any():
            self.taint = (threads if self.taint is None else threads | self.taint[0]), buffer

    def use_taint(self, use: str) -> None:
        """Report the use of an undefined value, if the current expression is tainted.

        Merely loading one is allowed, because TVM's reductions pass unused values around.
        """
        if self.taint is not None:
            self.report("undefined-value", self.taint[0].argmax(), use, buffer=self.taint[1])
            self.taint = None

    def allocate(self, new: Allocate) -> None:
        """Allocate a buffer for the current batch, with all of its elements undefined."""
        name = new.memory
        if new.space == "local":
            shape = new.size, self.batch.size
            data = np.zeros(shape, new.dtype)
            undefined = np.ones(shape, bool)
            self.registers[name] = Registers(name, new.dtype, data, undefined, [False] * new.size)
        elif new.space.startswith("wmma"):
            held = np.zeros((self.batch.size // WARP, new.size), new.dtype)
            self.fragments[name] = Fragments(name, new.space, held, np.zeros(0, bool))
        elif name in self.memories and new.space == "shared":
            self.loaded.clear()
            self.memories[name].shadow.defined[:] = False  # in a loop, it is the same memory
        else:
            self.memories[name] = Memory.allocate(new, len(self.batch.blocks))

    def declare(self, new: Declare) -> None:
        """Create a buffer over part of a pool, unless it exists already."""
        if new.memory not in self.memories:
            pool = self.memories[new.pool]
            size = min(new.size, (pool.size - new.first_byte) // bytes_of(new.dtype))
            self.memories[new.memory] = pool.part(new.memory, new.dtype, new.first_byte, size)

    def _identify(self, memory: Memory, index: int, itemsize: int) -> dict[str, Any]:
        """Return the `buffer` and `index` to report for a position in an allocation.

        The position counts in units of `itemsize` bytes.
        """
        whole = memory.whole
        byte = index * itemsize
        for part in (memory, *self.memories.values()):
            is_declared = part is not whole and part is self.memories.get(part.name)
            element = byte // part.data.itemsize - part.first
            if is_declared and part.whole is whole and 0 <= element < part.size:
                return {"buffer": part.name, "index": element}
        return {"buffer": whole.name, "index": byte // whole.data.itemsize}

    def out_of_bounds(self, name: str, size: int, verb: str, indices: Array) -> StopSimulation:
        """Report the first of `indices`, of shape (lanes, active threads), that is out of range."""
        outside = (indices < 0) | (indices >= size)
        column = outside.any(axis=0).argmax()
        index = int(indices[outside[:, column].argmax(), column])
        thread = self.mask.columns[column]
        return self.stop("out-of-bounds", thread, verb, buffer=name, index=index, size=size)

    def require_on_axes(self, name: str, verb: str, axes: list[tuple[Value, Value]]) -> None:
        """Check each (index, size) pair of an access as it was written.

        After flattening, an index past the end of its row would land in the next row unnoticed.
        """
        for index, size in axes:
            outside = ((index < 0) | (index >= size)) & self.mask.active
            if outside.any():
                column = outside.argmax()
                indices = tuple(int(self.wide(each)[column]) for each, _ in axes)
                name = self.memories[name].name if name in self.memories else name
                raise self.stop("out-of-bounds", column, verb, buffer=name, indices=indices)

    def of_active(self, value: Value) -> Value:
        """Return the columns of a value that belong to the active threads."""
        return self.mask.take(value) if np.ndim(value) and value.shape[-1] > 1 else value

    def _locate(self, place: Place, start: Value, offset: int, verb: str) -> Pattern:
        """Resolve an access to its pattern, check its bounds, and count its cost."""
        memory = self.memories[place.memory]
        shadow = memory.shadow
        if memory.data.dtype != place.dtype or shadow.used_by not in (None, memory):
            memory = memory.retyped(place.dtype)
        if shadow.used_by is None:
            shadow.used_by = memory
            if memory.space == "shared":
                shadow.watch(self.batch, self.function.barriers, "shared")
        key = id(memory), id(start), id(self.mask), place.steps
        pattern: Pattern = self.cache.get(key) or self.remember(
            key, Pattern(memory, self.batch, self.mask, start, place.steps)
        )
        if pattern.low + offset < 0 or pattern.high + offset >= memory.size:
            raise self._outside(place, pattern, offset, verb)
        totals = self.counts[memory.name, memory.space, verb]
        totals[:] = map(operator.add, totals, pattern.cost(offset))
        if self.observer:
            self.observer.on_access(memory, verb, self.trace[-1], pattern, offset)
        return pattern

    def _outside(self, place: Place, pattern: Pattern, offset: int, verb: str) -> StopSimulation:
        """Report an access outside its buffer, with the index in the buffer's own element type."""
        buffer = self.memories[place.memory]
        if place.axes and len(place.steps) == 1:  # its axes were all in range
            column = self.mask.columns[pattern.own.max(axis=0).argmax()]
            return self.stop(
                "short-layout",
                column,
                verb,
                buffer=buffer.name,
                index=pattern.high + offset,
                size=pattern.memory.size,
            )
        starts = (pattern.own + offset) * pattern.itemsize
        furthest_bytes = np.where(starts < 0, starts, starts + pattern.itemsize - 1)
        indices = furthest_bytes // buffer.data.itemsize
        return self.out_of_bounds(buffer.name, buffer.size, verb, indices)

    def _report_element(
        self, kind: str, verb: str, pattern: Pattern, offset: int, n: Value
    ) -> None:
        """Report a bug at the `n`th element of an access."""
        column = pattern.threads[n] - self.batch.first
        self.report(kind, column, verb, **self._element(pattern, offset, n))

    def _element(self, pattern: Pattern, offset: int, n: Value) -> dict[str, Any]:
        """Return the `buffer` and `index` to report for the `n`th element of an access."""
        index = int(pattern.own.flat[n]) + offset + pattern.memory.first
        return self._identify(pattern.memory, index, pattern.itemsize)

    def _require_defined(self, pattern: Pattern, offset: int, verb: str) -> None:
        """Report a read of an element that is unwritten, or that a copy may still be filling."""
        memory = pattern.memory
        if not memory.shadow.all_defined:
            defined = memory.is_defined(pattern.flat + offset)
            if not defined.all():
                self._report_element("uninitialized-read", verb, pattern, offset, defined.argmin())
        for copy in self.copies:
            if copy.memory.shadow is not memory.shadow:
                continue
            read = memory.cells_of(pattern.flat + offset)
            in_flight = copy.memory.cells_of(copy.indices)
            early = np.isin(read, in_flight)
            if early.any():
                cell = early.argmax()
                n = cell * pattern.flat.size // read.size
                copied = (in_flight == read[cell]).argmax() * copy.indices.size // in_flight.size
                reader = self._actor(pattern.threads[n], verb, self.event)
                copier = self._actor(self.batch.first + copy.columns[copied], "copies", copy.event)
                element = self._element(pattern, offset, n)
                self._record("unwaited-copy", reader, other=copier, **element)

    def load(self, place: Place, start: Value, offset: int) -> Value:
        """Load from global or shared memory for each active thread."""
        key = id(place), id(start), id(self.mask), offset
        if known := self.loaded.get(key):
            value, totals, amounts, _ = known
            totals[:] = map(operator.add, totals, amounts)
            return value
        pattern = self._locate(place, start, offset, "reads")
        memory = pattern.memory
        self._require_defined(pattern, offset, "reads")
        shadow = memory.shadow
        indices = pattern.indices + offset
        if shadow.claims:
            shadow.note_read(pattern, offset, self.event)
        if shadow.unread is not None:
            shadow.unread[memory.cells_of(indices)] = False
        value = self.mask.spread(memory.data.take(indices))
        if len(self.loaded) >= _LOADS_KEPT:
            self.loaded.clear()
        if not self.observer:
            totals = self.counts[memory.name, memory.space, "reads"]
            # The place and the pattern keep the ids in the key alive.
            self.loaded[key] = value, totals, pattern.cost(offset), (place, pattern)
        return value

    def _locate_write(self, place: Place, start: Value, offset: int) -> Pattern:
        """Resolve a write like `_locate`, and report an undefined value or a modified input."""
        self.use_taint("stores it")
        self.loaded.clear()
        pattern = self._locate(place, start, offset, "writes")
        if pattern.memory.role == "input":
            self._report_element("input-modified", "writes", pattern, offset, 0)
        return pattern

    def store(self, place: Place, start: Value, offset: int, value: Value) -> Pattern:
        """Store to global or shared memory, and return the access's pattern."""
        pattern = self._locate_write(place, start, offset)
        steps = place.steps
        # TVM splits a vector load that it cannot prove aligned, but no store.
        if len(steps) > 1 and steps == tuple(range(steps[0], steps[0] + len(steps))):
            self.require_alignment(
                Pointer(place, start, offset), len(steps) * pattern.itemsize, "writes"
            )
        pattern.memory.write(pattern, offset, self.of_active(value), self.event)
        return pattern

    def locate_atomic(self, pointer: Pointer) -> tuple[Memory, Array]:
        """Check and record an atomic access. Returns the memory, and each active thread's index."""
        pattern = self._locate_write(*pointer)
        memory = pattern.memory
        offset = pointer.offset
        self._require_defined(pattern, offset, ATOMIC_VERB)
        indices = pattern.flat + offset
        memory.shadow.defined[memory.cells_of(indices)] = True
        pattern.claim(offset, self.event, ATOMIC)
        return memory, indices

    def require_alignment(self, pointer: Pointer, size: int, verb: str) -> bool:
        """Report an access of `size` bytes if it is misaligned. Returns whether it is aligned."""
        place = pointer.place
        memory = self.memories[place.memory]
        itemsize = bytes_of(place.dtype)
        element = memory.data.itemsize
        alignment = math.gcd(size, WIDEST_ACCESS)
        starts = self.mask.take(self.wide(pointer.start)) + pointer.offset + place.steps[0]
        addresses = starts * itemsize + memory.first * element
        misaligned = addresses % alignment != 0
        if not misaligned.any():
            return True
        n = misaligned.argmax()
        index = int(starts[n]) * itemsize // element
        vector = Vector(max(1, size // element), element, alignment, int(addresses[n]))
        self.report(
            "misaligned", self.mask.columns[n], verb, buffer=memory.name, index=index, vector=vector
        )
        return False

    def barrier(self, scope: str) -> None:
        """Run a barrier. Report any thread that skips it, and the races that came before it."""
        batch = self.batch
        threads = None
        self.loaded.clear()
        if scope == "block":
            self.barriers_passed.append(self.event)
            if self.observer:
                self.observer.on_barrier(self.trace[-1], batch)
        if self.mask.count != batch.everyone.count:
            group = threads_in(scope, batch)
            arrived = np.repeat(self.mask.active.reshape(-1, group).any(axis=1), group)
            absent = arrived & self.running() & ~self.mask.active
            if scope != "warp" and absent.any():
                self.report("divergent-barrier", absent.argmax())
            threads = None if arrived.all() else batch.first + np.flatnonzero(arrived)
        for memory in self.memories.values():
            self.check_races(memory, scope, threads)

    def check_races(self, memory: Memory, scope: str, threads: Array | None = None) -> None:
        """Report a memory's races since the last barrier of `scope`, and forget those accesses."""
        shadow = memory.shadow
        for race in shadow.synchronise(scope, threads):
            writer, other = (
                self._actor(claim // EVENTS, _VERBS[access], claim % EVENTS)
                for claim, access in zip(race.claims, race.accesses, strict=True)
            )
            kind = "benign-race" if race.same_value else "race"
            first, second = sorted((writer.event, other.event))
            fence = next((event for event in self.fences if event > first), second)
            if kind == "race" and any(fence < event <= second for event in self.signals):
                kind = "signalled"  # a fence and an atomic may order them, which is not followed
            cell = race.index % (shadow.defined.size // memory.copies)
            self._record(kind, writer, other=other, **self._identify(memory, cell, shadow.itemsize))


class Observer:
    """The base class of a listener to a simulated launch. Every hook does nothing by default."""

    def on_batch(self, function: Function, batch: Batch) -> None:
        """Handle the start of a batch of blocks."""

    def on_statement(self, statement: Statement, mask: Mask) -> None:
        """Handle a statement that the threads in `mask` are about to run."""

    def on_access(
        self, memory: Memory, verb: str, statement: Statement, pattern: Pattern, offset: int
    ) -> None:
        """Handle a global or shared access. `verb` is "reads" or "writes"."""

    def on_barrier(self, statement: Statement, batch: Batch) -> None:
        """Handle a block barrier."""

    def on_copies(self, copies: Sequence[Copy]) -> None:
        """Handle a change in the list of unfinished asynchronous copies."""

    def on_bug(self, bug: Bug) -> None:
        """Handle a newly found bug. Benign races are not passed on."""
