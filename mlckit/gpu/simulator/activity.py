"""Counts how a launch divides its work among threads, for the requirements of GPU exercises.

Each warp has a clock, which an arithmetic instruction advances by one step, however few lanes are
active. A barrier advances all clocks of a block to the latest of them. So the latest clock at the
end is the critical path: about log n for a tree reduction, and n for a loop.
"""

import math
from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from mlckit.gpu.records import WARP, AccessCounts, Activity, Function, Statement, Store
from mlckit.gpu.simulator.dataflow import DataFlow
from mlckit.gpu.simulator.machine import Observer
from mlckit.gpu.simulator.memory import Copy, Memory, Pattern
from mlckit.gpu.simulator.threads import SECTOR_BYTES, Batch, LaunchShape, Mask, run_lengths
from mlckit.ir.records import Array


class ActivityCounter(Observer):
    """Observes one launch, and returns its `Activity` from `result()`."""

    def __init__(self, shape: LaunchShape) -> None:
        self._shape = shape
        self._live: dict[int, Counter[str]] = {}
        self._by_warps = Counter[str]()
        self._by_threads = Counter[str]()
        self._accesses: dict[tuple[str, str, str], _AccessCounter] = {}
        self._clocks = np.zeros((shape.blocks, shape.slots // WARP), np.int64)
        self._workers = np.zeros((shape.blocks, shape.slots), bool)
        self._overlapped = 0
        self._not_overlapping = 0

    def on_batch(self, function: Function, batch: Batch) -> None:
        self._live = self._live or DataFlow(function).live_instructions()
        self._blocks = slice(batch.blocks.start, batch.blocks.stop)
        self._writers: dict[tuple[str, int], Array] = {}  # the thread that last wrote each element
        self._fetched = 0  # elements read by the copy that is about to start
        self._exposed: dict[int, int] = {}  # for each copy in flight, the elements not yet hidden

    def on_statement(self, statement: Statement, mask: Mask) -> None:
        instructions = self._live.get(id(statement), Counter())
        for name, count in instructions.items():
            self._by_warps[name] += count * mask.warps
            self._by_threads[name] += count * mask.count
        if steps := instructions["arithmetic"]:
            self._advance(mask, steps)
            self._workers[self._blocks] |= mask.active.reshape(-1, self._shape.slots)
            self._hide_copies(steps * mask.count)

    def on_access(
        self, memory: Memory, verb: str, statement: Statement, pattern: Pattern, offset: int
    ) -> None:
        instructions = self._live.get(id(statement))
        if instructions is None:
            return
        verbs = [verb]
        is_plain_store = isinstance(statement, Store) and statement.place.memory == memory.name
        if verb == "writes" and instructions["atomic"] and not is_plain_store:
            verbs.append("atomics")
            queue = np.unique(pattern.flat, return_counts=True)[1].max()
            self._advance(pattern.mask, int(queue) - 1)
        if memory.space == "global" and instructions["copy"]:
            verbs.append("copies")
            self._fetched = pattern.flat.size
        for each in verbs:
            key = memory.name, memory.space, each
            if key not in self._accesses:
                self._accesses[key] = _AccessCounter(memory, self._shape)
            self._accesses[key].add(pattern)
        counter = self._accesses[memory.name, memory.space, verb]
        if memory.role != "input":
            counter.exchanged += self._exchanged(memory, verb, pattern, offset)
        if memory.space == "global":
            counter.add_global(verb, pattern, offset)

    def on_barrier(self, statement: Statement, batch: Batch) -> None:
        self._clocks[self._blocks] = self._clocks[self._blocks].max(axis=1, keepdims=True)

    def on_copies(self, copies: Sequence[Copy]) -> None:
        self._exposed = {c.event: self._exposed.get(c.event, self._fetched) for c in copies}
        self._fetched = 0

    def _advance(self, mask: Mask, steps: int) -> None:
        """Advance the clock of each warp that has an active thread."""
        clocks = self._clocks[self._blocks]
        clocks += steps * mask.active_warps.reshape(clocks.shape)

    def _hide_copies(self, work: int) -> None:
        """Credit arithmetic against the copies in flight.

        One operation hides one element of each.
        """
        if not self._exposed:
            self._not_overlapping += work
        for event, exposed in self._exposed.items():
            hidden = min(exposed, work)
            self._exposed[event] -= hidden
            self._overlapped += hidden

    def _exchanged(self, memory: Memory, verb: str, pattern: Pattern, offset: int) -> int:
        """Record a write's threads, or count a read's elements that another thread wrote."""
        key = memory.name, memory.data.size
        if key not in self._writers:
            self._writers[key] = np.full(memory.data.size, -1)
        writers = self._writers[key]
        indices = pattern.flat + offset
        if verb == "writes":
            writers[indices] = pattern.threads
            return 0
        last = writers[indices]
        return int(np.count_nonzero((last >= 0) & (last != pattern.threads)))

    def result(self) -> Activity:
        return Activity(
            steps=int(self._clocks.max(initial=0)),
            workers=int(self._workers.sum()),
            workers_a_block=int(self._workers.sum(axis=1).max(initial=0)),
            by_warps=dict(+self._by_warps),
            by_threads=dict(+self._by_threads),
            accesses=tuple(counter.result(*key) for key, counter in self._accesses.items()),
            overlapped=self._overlapped,
            not_overlapping=self._not_overlapping,
        )


class _AccessCounter:
    """Accumulates the counts for one kind of access to one buffer."""

    def __init__(self, memory: Memory, shape: LaunchShape) -> None:
        fits = math.prod(memory.shape) == memory.size  # unless it is viewed as another type
        self.shape = memory.shape if fits and memory.shape else (memory.size,)
        self.by_thread = np.zeros(shape.blocks * shape.slots, np.int64)
        self.lowest = np.full((len(self.shape), shape.blocks), memory.size)  # by axis and block
        self.highest = np.full_like(self.lowest, -1)
        self.runs = np.zeros(3, np.int64)
        self.exchanged = 0
        self._known_runs = WeakKeyDictionary[Pattern, dict[int, Array]]()

    def add(self, pattern: Pattern) -> None:
        """Add an access's elements to the count of each active thread."""
        batch = pattern.batch
        threads = self.by_thread[batch.first : batch.first + batch.size]
        np.add(threads, len(pattern.own), out=threads, where=pattern.mask.active)

    def add_global(self, verb: str, pattern: Pattern, offset: int) -> None:
        """Count an access's runs of adjacent addresses. A write also extends its block's patch."""
        known = self._known_runs.setdefault(pattern, {})
        phase = pattern.phase(offset)
        if phase not in known:
            lengths = run_lengths(*pattern.requests(offset)) // pattern.itemsize
            row = next((size for size in reversed(self.shape) if size > 1), 1)
            is_long = lengths >= min(row, SECTOR_BYTES // pattern.itemsize)
            known[phase] = np.array([lengths.sum(), is_long.sum(), (~is_long).sum()])
        self.runs += known[phase]
        if verb == "writes":
            blocks = pattern.threads // pattern.batch.shape.slots
            for axis, indices in enumerate(np.unravel_index(pattern.flat + offset, self.shape)):
                np.minimum.at(self.lowest[axis], blocks, indices)
                np.maximum.at(self.highest[axis], blocks, indices)

    def result(self, buffer: str, space: str, verb: str) -> AccessCounts:
        sides = (self.highest - self.lowest + 1).max(axis=1)
        distinct, long_runs, short_runs = self.runs.tolist()
        return AccessCounts(
            buffer,
            space,
            verb,
            elements=int(self.by_thread.sum()),
            threads=int(np.count_nonzero(self.by_thread)),
            most=int(self.by_thread.max()),
            exchanged=self.exchanged,
            patch=tuple(int(side) for side in sides if side > 0),
            distinct=distinct,
            long_runs=long_runs,
            short_runs=short_runs,
        )
