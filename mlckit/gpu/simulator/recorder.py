"""Records each thread's accesses and each warp's costliest request, for `mk.threads`.

An access is stored as the key `thread * size + element`, so sorting groups the keys by thread.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from mlckit.gpu.records import WARP, Statement
from mlckit.gpu.simulator.machine import Observer
from mlckit.gpu.simulator.memory import Memory, Pattern
from mlckit.gpu.simulator.threads import Batch, Bug, LaunchShape, request_costs
from mlckit.ir.records import Array

_MAX_PIECES = 256  # before they are merged


MAX_PHASES = 24


@dataclass(frozen=True)
class Request:
    """One memory instruction of one warp."""

    warp: int  # numbered through the whole grid
    statement: str
    addresses: tuple[int, ...]  # in bytes, by lane; -1 for an idle lane
    width: int  # bytes for each lane
    cost: int  # sectors of global memory, or bank conflicts in shared memory


@dataclass
class Touches:
    """All of one launch's reads of a buffer, or all of its writes."""

    space: str
    size: int
    itemsize: int
    pieces: list[Array] = field(default_factory=list)  # of thread * size + element
    costliest: dict[int, Request] = field(default_factory=dict)  # by warp, in the recorded blocks
    worst: Request | None = None  # the costliest of the whole launch

    def merged(self) -> Array:
        """Merge the pieces into one sorted array of distinct keys, and return it."""
        if len(self.pieces) != 1:
            self.pieces = [np.unique(np.concatenate([np.zeros(0, np.int64), *self.pieces]))]
        return self.pieces[0]

    def elements(self, threads: range) -> Array:
        """Return the sorted distinct elements that a range of threads accessed."""
        keys = self.merged()
        start, stop = np.searchsorted(keys, [threads.start * self.size, threads.stop * self.size])
        return np.unique(keys[start:stop] % self.size)


@dataclass
class Phase:
    """The accesses that one block makes between two barriers."""

    # Those that touch memory, in order:
    statements: dict[Statement, None] = field(default_factory=dict)
    # By buffer and verb, pieces of `thread * size + element`:
    touched: dict[tuple[str, str], list[Array]] = field(default_factory=lambda: defaultdict(list))
    barrier: Statement | None = None  # the barrier that ends this phase


class Recorder(Observer):
    """Records the accesses of some blocks of a launch, and the phases of the first such block."""

    def __init__(self, shape: LaunchShape, blocks: list[int]) -> None:
        self.shape = shape
        self.blocks = blocks
        self.touches: dict[tuple[str, str], Touches] = {}  # by buffer and verb
        self.block = blocks[0] if blocks else 0  # the block whose phases are recorded
        self.count = 1  # of its phases
        self.phases = [Phase()]  # the first MAX_PHASES of them
        self.race: Bug | None = None
        self._seen = WeakKeyDictionary[Pattern, tuple[Array, set[object]]]()

    def _add_to_phase(
        self, memory: Memory, verb: str, statement: Statement, pattern: Pattern, offset: int
    ) -> None:
        """Record `self.block`'s part of an access in its phase, the span between two barriers."""
        batch = pattern.batch
        if self.count > MAX_PHASES or self.block not in batch.blocks:
            return
        first = self.block * self.shape.slots - batch.first
        start, stop = np.searchsorted(pattern.mask.columns, [first, first + self.shape.slots])
        if start < stop:
            threads = pattern.mask.columns[start:stop] - first
            keys = threads * memory.size + pattern.own[:, start:stop] + offset
            self.phases[-1].statements[statement] = None
            self.phases[-1].touched[memory.name, verb].append(keys.ravel())

    def on_barrier(self, statement: Statement, batch: Batch) -> None:
        if self.block in batch.blocks:
            self.count += 1
            if self.count <= MAX_PHASES + 1:
                self.phases[-1].barrier = statement
            if self.count <= MAX_PHASES:
                self.phases.append(Phase())

    def on_bug(self, bug: Bug) -> None:
        if bug.other and not self.race:
            self.race = bug

    def on_access(
        self, memory: Memory, verb: str, statement: Statement, pattern: Pattern, offset: int
    ) -> None:
        self._add_to_phase(memory, verb, statement, pattern, offset)
        blank = Touches(memory.space, memory.size, pattern.itemsize)
        touches = self.touches.setdefault((memory.name, verb), blank)
        if pattern not in self._seen:
            wanted = np.isin(pattern.threads // self.shape.slots, self.blocks)
            every_key = pattern.threads * memory.size + pattern.own.ravel()
            self._seen[pattern] = every_key[wanted], set()
        keys, done = self._seen[pattern]
        if keys.size and (verb, offset) not in done:
            done.add((verb, offset))
            touches.pieces.append(np.unique(keys + offset))
            if len(touches.pieces) > _MAX_PIECES:
                touches.merged()
        priced = verb, "phase", pattern.phase(offset)
        if priced not in done:
            done.add(priced)
            recorded = np.unique((keys + offset) // memory.size // WARP).tolist()
            _note_requests(touches, statement.text, pattern, offset, recorded)


def _note_requests(
    touches: Touches, statement: str, pattern: Pattern, offset: int, recorded: list[int]
) -> None:
    """Update the costliest request of each recorded warp, and of the whole launch."""
    rows, width = pattern.requests(offset)
    costs = np.where(rows.max(axis=1) >= 0, request_costs(touches.space, rows, width), -1)
    # A vector that takes several instructions gives each warp a row for each.
    first = pattern.batch.first // WARP
    count = pattern.batch.size // WARP
    rows = rows.reshape(-1, count, WARP)
    costs = costs.reshape(-1, count)
    instruction = costs.argmax(axis=0)
    highest = costs.max(axis=0)

    def costlier(known: Request | None, warp: int) -> Request:
        n = warp - first
        if known and known.cost >= highest[n]:
            return known
        addresses = tuple(rows[instruction[n], n].tolist())
        return Request(warp, statement, addresses, width, int(highest[n]))

    for warp in recorded:
        touches.costliest[warp] = costlier(touches.costliest.get(warp), warp)
    touches.worst = costlier(touches.worst, first + int(highest.argmax()))
