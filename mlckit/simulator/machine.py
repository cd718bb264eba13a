"""The state of one running function: its threads, its memories, and its barriers."""

import math
import operator
from bisect import bisect_left
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from mlckit.records import kernels as k
from mlckit.records.findings import Unsupported
from mlckit.records.launches import WARP
from mlckit.records.params import Array
from mlckit.simulator.memory import Memory, Pattern
from mlckit.simulator.observer import Observer
from mlckit.simulator.races import ATOMIC, EVENTS
from mlckit.simulator.storage import Copy, Fragments, Registers
from mlckit.simulator.threads import Actor, Batch, Fault, Mask, Shape, Stop, Vector

Value = Any  # one number for all threads, or an array whose last axis is the thread

MAX_TURNS = 300_000  # of loops whose end depends on the data
RUNS, CONTINUE, BREAK, EXIT = range(4)  # where a thread has gone
_VERBS = ("reads", "writes", "atomically updates")
_CACHED_BYTES = 2**28
_LOADS_KEPT = 256
_WIDEST_ACCESS = 16  # bytes


class Pointer(NamedTuple):
    place: k.Place
    start: Value  # the part that differs between threads
    offset: int


class Machine:
    def __init__(
        self, function: k.Function, faults: list[Fault], observer: Observer | None
    ) -> None:
        self.function, self.faults, self.observer = function, faults, observer
        self.trail = [k.Statement("")]  # each statement that has run; an event is a place in this
        self.memories: dict[str, Memory] = {}
        self.registers: dict[str, Registers] = {}
        self.fragments: dict[str, Fragments] = {}
        self.variables: dict[str, Value] = {}
        # The threads for which the expression so far used an undefined local value, and its buffer.
        self.taint: tuple[Array, str] | None = None
        self.tainted_variables: dict[str, tuple[Array, str] | None] = {}
        self.counts = defaultdict[tuple[str, str, str], list[int]](lambda: [0, 0, 0, 0])
        self.tensor_products = 0
        self.excused_a_race = False
        self.turns = 0
        self.begin(Batch(Shape((1, 1, 1), (1, 1, 1)), range(1)))

    def begin(self, batch: Batch) -> None:
        self.batch, self.mask = batch, batch.everyone
        self.variables |= batch.indices
        self.fixed: dict[int, Value] = {}  # expressions that depend only on the thread
        self.cache: dict[object, Any] = {}
        self.loaded: dict[object, Any] = {}  # since the last store or barrier
        self.gone = np.full(batch.size, RUNS)
        self.barriers_passed: list[int] = []  # as events
        self.copies: list[Copy] = []
        self.committed = np.zeros(batch.size, int)  # groups of copies, by thread
        if self.observer:
            self.observer.begins(self.function, batch)

    @property
    def event(self) -> int:
        return len(self.trail) - 1

    def wide(self, value: Value) -> Array:
        """A value with a column for each thread, even if they all share it."""
        return np.broadcast_to(value, self.batch.size)

    def running(self) -> Array:
        """The threads that exist, and have not returned."""
        return np.asarray(self.batch.everyone.active & (self.gone != EXIT))

    def leave(self, how: int) -> None:
        """The active threads return, or leave their loop or its turn."""
        self.gone[self.mask.active] = how
        self.resume(self.mask)

    def resume(self, outer: Mask, back_from: int = RUNS) -> None:
        """Go on with these threads, but for those that have gone further than `back_from`."""
        self.mask = outer
        self.gone[outer.active & (self.gone <= back_from)] = RUNS
        self.mask = self.narrow(self.gone == RUNS, True)

    def remember(self, key: object, value: Any) -> Any:
        if len(self.cache) * self.batch.size * 64 > _CACHED_BYTES or len(self.cache) > 4096:
            self.cache.clear()
        self.cache[key] = value
        return value

    def narrow(self, test: Array, holds: bool) -> Mask:
        """The active threads for which `test` comes out this way."""
        active = self.mask.active & (test if holds else ~test)
        key = active.tobytes()  # equal masks must be one object, since patterns are kept by mask
        mask: Mask = self.cache.get(key) or self.remember(key, Mask(active))
        return mask

    def report(self, kind: str, column: int, verb: str, **details: Any) -> None:
        self._record(
            Fault(kind, self._actor(self.batch.first + column, verb, self.event), **details)
        )

    def _actor(self, thread: int, verb: str, event: int) -> Actor:
        statement, phase = self.trail[event], bisect_left(self.barriers_passed, event)
        where = self.batch.shape.locate(thread)
        return Actor(*where, verb, statement.text, statement.line, event, phase)

    def _record(self, fault: Fault) -> None:
        if all((old.kind, old.buffer) != (fault.kind, fault.buffer) for old in self.faults):
            self.faults.append(fault)
            if self.observer:
                self.observer.finds(fault)

    def count_turn(self) -> None:
        self.turns += 1
        if self.turns > MAX_TURNS:
            self.report("timeout", self.mask.columns[0], "")
            raise Stop

    def add_taint(self, threads: Array, buffer: str) -> None:
        threads = (threads if threads.ndim == 1 else threads.any(axis=0)) & self.mask.active
        if threads.any():
            self.taint = (threads if self.taint is None else threads | self.taint[0]), buffer

    def use_taint(self, use: str) -> None:
        """Report an undefined value at its use. TVM's reductions pass some around unused."""
        if self.taint is not None:
            self.report("undefined-value", int(self.taint[0].argmax()), use, buffer=self.taint[1])
            self.taint = None

    def allocate(self, new: k.Allocate) -> None:
        if new.space == "local":
            shape = new.size, self.batch.size
            blank = np.zeros(shape, new.dtype), np.ones(shape, bool), [False] * new.size
            self.registers[new.memory] = Registers(new.memory, *blank)
        elif new.space.startswith("wmma"):
            held = np.zeros((self.batch.size // WARP, new.size), new.dtype)
            self.fragments[new.memory] = Fragments(new.memory, new.space, held, np.zeros(0, bool))
        elif new.memory in self.memories and new.space == "shared":
            self.loaded.clear()
            self.memories[new.memory].defined[:] = False  # in a loop, it is the same memory again
        else:
            copies = self.batch.blocks
            data = np.zeros(new.size * copies, new.dtype)
            self.memories[new.memory] = Memory(new.memory, new.space, data, False, copies)

    def out_of_bounds(self, name: str, size: int, verb: str, indices: Array) -> Stop:
        outside = (indices < 0) | (indices >= size)
        column = int(outside.any(axis=0).argmax())
        index = int(indices[outside[:, column].argmax(), column])
        thread = self.mask.columns[column]
        self.report("out-of-bounds", thread, verb, buffer=name, index=index, size=size)
        return Stop()

    def require_on_axes(self, name: str, verb: str, axes: list[tuple[Value, Value]]) -> None:
        """Test each index as it was written. Flattened, one past its row would be in the next."""
        for index, size in axes:
            if (outside := ((index < 0) | (index >= size)) & self.mask.active).any():
                column = int(outside.argmax())
                indices = tuple(int(self.wide(each)[column]) for each, _ in axes)
                name = self.memories[name].name if name in self.memories else name
                self.report("out-of-bounds", column, verb, buffer=name, indices=indices)
                raise Stop

    def of_active(self, value: Value) -> Value:
        return self.mask.take(value) if np.ndim(value) and value.shape[-1] > 1 else value

    def _locate(
        self, place: k.Place, start: Value, offset: int, verb: str
    ) -> tuple[Memory, Pattern]:
        memory = self.memories[place.memory]
        if memory.data.dtype != place.dtype:
            memory.retype(np.dtype(place.dtype))
            if memory.claims and not memory.in_use:  # they count in elements
                memory.watch(self.batch, self.function.barriers)
        if not memory.claims and memory.space == "shared":
            memory.watch(self.batch, self.function.barriers)
        memory.in_use = True
        key = place.memory, id(start), id(self.mask), place.steps
        if not (pattern := self.cache.get(key)):
            pattern = self.remember(key, Pattern(memory, self.batch, self.mask, start, place.steps))
        if pattern.low + offset < 0 or pattern.high + offset >= memory.size:
            raise self.out_of_bounds(memory.name, memory.size, verb, pattern.own + offset)
        totals = self.counts[memory.name, memory.space, verb]
        for position, amount in enumerate((pattern.flat.size, *pattern.cost(offset))):
            totals[position] += amount
        if self.observer:
            self.observer.accesses_memory(memory, verb, self.trail[-1], pattern, offset)
        return memory, pattern

    def _report_element(
        self, kind: str, verb: str, memory: Memory, pattern: Pattern, offset: int, n: int
    ) -> None:
        column, index = pattern.threads[n] - self.batch.first, int(pattern.own.flat[n]) + offset
        self.report(kind, column, verb, buffer=memory.name, index=index)

    def _require_defined(self, memory: Memory, pattern: Pattern, offset: int, verb: str) -> None:
        if not memory.all_defined and not (defined := memory.defined[pattern.flat + offset]).all():
            self._report_element(
                "uninitialized-read", verb, memory, pattern, offset, int(defined.argmin())
            )
        for copy in (copy for copy in self.copies if copy.memory is memory):
            if (early := np.isin(pattern.flat + offset, copy.indices)).any():
                n = int(early.argmax())
                copier = copy.columns[(copy.indices == pattern.flat[n] + offset).argmax()]
                reader = self._actor(pattern.threads[n], verb, self.event)
                other = self._actor(self.batch.first + copier, "copies", copy.event)
                index = int(pattern.own.flat[n]) + offset
                self._record(Fault("unwaited-copy", reader, memory.name, index, other=other))

    def load(self, place: k.Place, start: Value, offset: int) -> Value:
        key = id(place), id(start), id(self.mask), offset
        if known := self.loaded.get(key):
            value, totals, amounts, _ = known
            totals[:] = map(operator.add, totals, amounts)
            return value
        memory, pattern = self._locate(place, start, offset, "reads")
        self._require_defined(memory, pattern, offset, "reads")
        if memory.claims:
            memory.note_read(pattern, offset, self.event)
        indices = pattern.indices + offset
        if memory.unread is not None:
            memory.unread[indices] = False
        value = self.mask.spread(memory.data.take(indices))
        if len(self.loaded) >= _LOADS_KEPT:
            self.loaded.clear()
        if not self.observer:
            totals = self.counts[memory.name, memory.space, "reads"]
            amounts = pattern.flat.size, *pattern.cost(offset)
            self.loaded[key] = value, totals, amounts, (place, pattern)  # which keep their ids
        return value

    def _locate_write(self, place: k.Place, start: Value, offset: int) -> tuple[Memory, Pattern]:
        self.use_taint("stores it")
        self.loaded.clear()
        memory, pattern = self._locate(place, start, offset, "writes")
        if memory.role == "input":
            self._report_element("input-modified", "writes", memory, pattern, offset, 0)
        return memory, pattern

    def store(self, place: k.Place, start: Value, offset: int, value: Value) -> Pattern:
        memory, pattern = self._locate_write(place, start, offset)
        if len(place.steps) > 1:  # TVM splits a load that it cannot prove aligned, but no store
            self.require_alignment(Pointer(place, start, offset), "writes")
        memory.write(pattern, offset, self.of_active(value), self.event)
        return pattern

    def locate_atomic(self, pointer: Pointer) -> tuple[Memory, Array]:
        """The memory, and the element of each active thread."""
        if pointer.place.memory not in self.memories:
            raise Unsupported(f"an atomic on {pointer.place.memory}, which only one thread has")
        (memory, pattern), offset = self._locate_write(*pointer), pointer.offset
        self._require_defined(memory, pattern, offset, _VERBS[ATOMIC])
        indices = pattern.flat + offset
        memory.defined[indices] = True
        memory.claim(indices, pattern.span(offset), pattern.claims + self.event, ATOMIC)
        return memory, indices

    def require_alignment(self, pointer: Pointer, verb: str) -> None:
        """Test the address of a vector."""
        place, memory = pointer.place, self.memories[pointer.place.memory]
        lanes, itemsize = len(place.steps), np.dtype(place.dtype).itemsize
        if place.steps != tuple(range(place.steps[0], place.steps[0] + lanes)):
            return  # its lanes are stored one by one
        alignment = math.gcd(lanes * itemsize, _WIDEST_ACCESS)
        starts = self.mask.take(self.wide(pointer.start)) + pointer.offset + place.steps[0]
        if (astray := starts * itemsize % alignment != 0).any():
            first = int(astray.argmax())
            details = {"buffer": memory.name, "index": int(starts[first])}
            vector = Vector(lanes, itemsize, alignment)
            self.report("misaligned", self.mask.columns[first], verb, vector=vector, **details)

    def barrier(self, scope: str) -> None:
        batch, threads = self.batch, None
        self.loaded.clear()
        if scope == "block":
            self.barriers_passed.append(self.event)
            if self.observer:
                self.observer.passes_barrier(self.trail[-1], batch)
        if self.mask.count != batch.everyone.count:
            group = WARP if scope == "warp" else batch.shape.slots
            arrived = np.repeat(self.mask.active.reshape(-1, group).any(axis=1), group)
            absent = arrived & self.running() & ~self.mask.active
            if scope == "block" and absent.any():
                self.report("divergent-barrier", int(absent.argmax()), "")
            threads = None if arrived.all() else batch.first + np.flatnonzero(arrived)
        for memory in self.memories.values():
            self.settle(memory, scope, threads)

    def settle(self, memory: Memory, scope: str, threads: Array | None = None) -> None:
        for clash in memory.synchronise(scope, threads):
            writer, other = (
                self._actor(claim // EVENTS, _VERBS[access], claim % EVENTS)
                for claim, access in zip(clash.claims, clash.accesses, strict=True)
            )
            self._record(Fault("race", writer, memory.name, clash.index % memory.size, other=other))
        self.excused_a_race |= any(claims.excused for claims in memory.claims.values())
