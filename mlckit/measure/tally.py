"""Counts what each statement of a simulated launch costs, for `mk.profile`.

The counts cover the whole launch. The addresses of a few blocks, spread over the grid, are kept as
well. The methods of `Buffer` and `Access` replay those to measure what a fix would save.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mlckit.gpu.instruction_set import INSTRUCTIONS
from mlckit.gpu.records import (
    WARP,
    Allocate,
    Evaluate,
    Function,
    Let,
    Statement,
    Store,
    buffers_read,
    roots_of,
)
from mlckit.gpu.simulator.dataflow import DataFlow
from mlckit.gpu.simulator.machine import Observer
from mlckit.gpu.simulator.memory import Memory, Pattern
from mlckit.gpu.simulator.threads import (
    BANK_BYTES,
    SECTOR_BYTES,
    Batch,
    LaunchShape,
    Mask,
    bank_conflicts,
    gaps,
    minimum_cost,
    requests,
)
from mlckit.ir.records import Array

_SAMPLED_BLOCKS = 5
_SAMPLED_ADDRESSES = 2**21  # for each access; the rest of a longer loop is left out
_REGISTERS = 64  # the values of one buffer that a thread can be asked to keep
_REPLAYED = 64  # executions of each access to replay
_PADDINGS = 8  # to try

# How the global addresses of most neighbouring threads are spaced. A broadcast is "other".
Spacing = Literal["adjacent", "apart", "other"]


class Sample(NamedTuple):
    """An access pattern in only the sampled blocks, with a column for each of their threads."""

    threads: Array  # numbered through the whole grid
    active: Array
    elements: Array  # a row for each lane of a vector, without the offset


@dataclass(frozen=True)
class Reuse:
    """How often the sampled blocks repeat their loads from one buffer."""

    in_thread: float  # loads for each one that remains if threads keep their recent values
    in_block: float  # those remaining loads for each element that a block reads
    readers: float  # the threads of a block that read each of those elements
    block_bytes: int  # the most that a block reads, counting each element once
    sectors: float  # the launch's sectors, if each block loaded each of its own only once
    exchanged: bool  # whether a thread reads an element that another writes


@dataclass
class Access:
    """The launch's totals for one statement's reads or writes of one buffer, with one spacing."""

    buffer: "Buffer"
    statement: Statement
    verb: str
    spacing: Spacing
    instructions: Counter[str]  # of the statement
    indirect: bool  # whether the data decides an address in the statement
    elements: int = 0
    requests: int = 0
    sectors: int = 0
    conflicts: int = 0
    needed: int = 0  # the fewest sectors, or passes over the banks, that could serve the requests
    sampled: int = 0  # addresses

    def stride(self) -> int:
        """Return the usual distance between neighbouring threads' elements, or 0 if unknown."""
        steps = np.concatenate([[0], *(gaps(rows) for rows, _ in self.replayed())])
        values, counts = np.unique(steps[steps > 0], return_counts=True)
        return int(values[counts.argmax()]) // self.buffer.itemsize if values.size else 0

    def replayed(self) -> list[tuple[Array, int]]:
        """Return the warp requests of an evenly spaced sample of its executions."""
        runs = [(sample, offset) for each, sample, offset in self.buffer.trace if each is self]
        step = len(runs) // _REPLAYED | 1  # odd, to avoid matching a loop's period
        size = self.buffer.itemsize
        return [
            requests((sample.elements + offset) * size, sample.active, size)
            for sample, offset in runs[::step]
        ]


@dataclass
class Buffer:
    """All of a launch's accesses to one buffer."""

    name: str
    space: str
    size: int
    itemsize: int
    touched: dict[str, Array] = field(default_factory=dict)  # in global memory, a mask by verb
    accesses: list[Access] = field(default_factory=list)
    trace: list[tuple[Access, Sample, int]] = field(default_factory=list)  # with offsets, in order

    def of(self, verb: str) -> list[Access]:
        """Return the buffer's "reads" or its "writes"."""
        return [access for access in self.accesses if access.verb == verb]

    def elements(self, verb: str) -> int:
        """Return the number of elements that all threads together read, or write."""
        return sum(access.elements for access in self.of(verb))

    def reuse(self, slots: int) -> Reuse | None:
        """Measure the repeated loads. Returns None if the sampled blocks make no load."""
        loads = self._keys("reads")
        if not loads.size:
            return None
        loads = loads[np.argsort(loads // self.size, kind="stable")]  # each thread's, in order
        positions = np.argsort(loads, kind="stable")
        is_repeat = np.diff(loads[positions]) == 0
        left = len(loads) - int((is_repeat & (np.diff(positions) <= _REGISTERS)).sum())

        own = _distinct(loads)
        threads, elements = np.divmod(own, self.size)
        first_of_block = threads // slots * self.size
        of_blocks = _distinct(first_of_block + elements)
        sectors = _distinct(first_of_block + elements * self.itemsize // SECTOR_BYTES)
        scale = self.elements("reads") / len(loads)

        stores = _distinct(self._keys("writes"))
        of_others = np.setdiff1d(own, stores, assume_unique=True) % self.size
        exchanged = bool(np.isin(of_others, stores % self.size).any())
        most = np.unique(of_blocks // self.size, return_counts=True)[1].max()
        return Reuse(
            in_thread=len(loads) / left,
            in_block=left / len(of_blocks),
            readers=len(own) / len(of_blocks),
            block_bytes=int(most) * self.itemsize,
            sectors=len(sectors) * scale,
            exchanged=exchanged,
        )

    def density(self, verb: str) -> float:
        """Return the fraction of the elements in the touched sectors that some thread accesses."""
        elements = np.flatnonzero(self.touched[verb])
        sectors = _distinct(elements * self.itemsize // SECTOR_BYTES)
        there = min(len(sectors) * SECTOR_BYTES // self.itemsize, self.size)
        return len(elements) / there

    def fills_vectors(self, verb: str, lanes: int) -> bool:
        """Return whether each thread's elements form whole aligned vectors of a legal size."""
        if lanes < 2 or lanes * self.itemsize not in (2, 4, 8, 16):
            return False
        threads, elements = np.divmod(_distinct(self._keys(verb)), self.size)
        vectors = _distinct(threads * self.size + elements // lanes)
        return len(vectors) * lanes == len(elements)

    def best_padding(self, row: int) -> tuple[int, float]:
        """Return the best padding after every `row` elements, and the share of conflicts left."""
        replays = [(access, access.replayed()) for access in self.accesses]
        widths = [width for _, requests in replays for _, width in requests]
        unit = max([BANK_BYTES, *widths]) // self.itemsize  # less would misalign a vector

        def conflicts(padding: int) -> float:
            total = 0.0
            for access, replayed in replays:
                found = made = 0
                for rows, width in replayed:
                    shift = rows // (row * self.itemsize) * padding * self.itemsize
                    padded = np.where(rows < 0, rows, rows + shift)
                    found += int(bank_conflicts(padded, width).sum())
                    made += int((rows.max(axis=1) >= 0).sum())
                total += found * access.requests / max(1, made)
            return total

        left = {padding: conflicts(padding) for padding in range(0, (_PADDINGS + 1) * unit, unit)}
        best = min(left, key=left.__getitem__)
        return best, left[best] / left[0] if left[0] else 1

    def _keys(self, verb: str) -> Array:
        """Return `thread * size + element` for each of the sampled reads or writes, in order."""
        pieces = [
            (sample.threads * self.size + sample.elements + offset)[:, sample.active].ravel()
            for access, sample, offset in self.trace
            if access.verb == verb
        ]
        return np.concatenate([np.zeros(0, np.int64), *pieces])


@dataclass
class Lanes:
    """How well one statement fills its warps. Each execution counts `weight` times."""

    statement: Statement
    by_data: bool  # whether the data decides which threads run it
    weight: int
    warps: int = 0
    idle: int = 0  # lanes in those warps
    spare: int = 0  # warps that would not run, if each block's scattered threads were neighbours
    # Whether the first block has a warp with several scattered threads. A guard at the end of the
    # grid does not cause that, and nor does a store by one lane of each warp.
    interleaved: bool = False


class Tally(Observer):
    """Observes one launch, and sums its flops, memory costs and idle lanes by statement."""

    def __init__(self, shape: LaunchShape) -> None:
        self.shape = shape
        self.buffers: dict[str, Buffer] = {}
        self._accesses: dict[object, Access] = {}
        self.lanes: dict[int, Lanes] = {}  # by the id of a statement that does work
        self.flops = 0
        self.tensor_flops = 0
        self.has_state = False  # whether it has any memory of its own, even a local variable
        self.depends_on_lanes = False  # whether it matters which lane of a warp a thread is
        self._sampled = np.linspace(0, shape.blocks - 1, _SAMPLED_BLOCKS).round()
        self._patterns = WeakKeyDictionary[Pattern, tuple[Sample, dict[int, tuple[int, Spacing]]]]()
        self._masks = WeakKeyDictionary[Mask, tuple[int, bool]]()

    def on_batch(self, function: Function, batch: Batch) -> None:
        self._is_first_batch = batch.first == 0
        if self._is_first_batch:
            self._flow = DataFlow(function)
            self._live = defaultdict(Counter, self._flow.live_instructions())
            used = INSTRUCTIONS.keys() & chain.from_iterable(self._live.values())
            self.depends_on_lanes = "warp" in function.barriers or any(
                INSTRUCTIONS[name].depends_on_lane for name in used
            )

    def accesses(self, space: str) -> list[Access]:
        """Return all accesses to "global" or to "shared" memory."""
        return [access for buffer in self.buffers_in(space) for access in buffer.accesses]

    def buffers_in(self, space: str) -> list[Buffer]:
        return [buffer for buffer in self.buffers.values() if buffer.space == space]

    def on_statement(self, statement: Statement, mask: Mask) -> None:
        instructions = self._live[id(statement)]
        self.has_state |= isinstance(statement, Allocate)
        self.flops += instructions["flops"] * mask.count
        self.tensor_flops += instructions["tensor_flops"] * mask.warps
        if instructions["block_flops"]:
            blocks = mask.active.reshape(-1, self.shape.slots).any(axis=1)
            self.flops += instructions["block_flops"] * int(blocks.sum())
        if id(statement) not in self.lanes:
            weight = _weight(statement, instructions)
            self.lanes[id(statement)] = Lanes(
                statement, self._flow.is_guarded_by_data(statement), weight
            )
        lanes = self.lanes[id(statement)]
        lanes.warps += lanes.weight * mask.warps
        if idle := lanes.weight * (mask.warps * WARP - mask.count):
            if mask not in self._masks:
                self._masks[mask] = _scattering(mask, self.shape)
            spare, interleaved = self._masks[mask]
            lanes.idle += idle
            lanes.spare += lanes.weight * spare
            lanes.interleaved |= interleaved and self._is_first_batch

    def on_access(
        self, memory: Memory, verb: str, statement: Statement, pattern: Pattern, offset: int
    ) -> None:
        name = memory.name
        if name not in self.buffers:
            self.buffers[name] = Buffer(name, memory.space, memory.size, pattern.itemsize)
        buffer = self.buffers[name]
        if pattern not in self._patterns:
            self._patterns[pattern] = self._sample(pattern), {}
        sample, spreads = self._patterns[pattern]
        phase = pattern.phase(offset)
        if phase not in spreads:
            spreads[phase] = _needs_and_spacing(pattern, offset)
        needed, spacing = spreads[phase]
        key = name, id(statement), verb, spacing
        access = self._accesses.get(key)
        if not access:
            indirect = self._flow.is_indexed_by_data(statement)
            access = Access(buffer, statement, verb, spacing, self._live[id(statement)], indirect)
            self._accesses[key] = access
            buffer.accesses.append(access)
        elements, requests, sectors, conflicts = pattern.cost(offset)
        access.elements += elements
        access.requests += requests
        access.sectors += sectors
        access.conflicts += conflicts
        access.needed += needed
        if access.sampled < _SAMPLED_ADDRESSES and sample.active.any():
            access.sampled += sample.elements.size
            buffer.trace.append((access, sample, offset))
        if memory.space == "global":
            if verb not in buffer.touched:
                buffer.touched[verb] = np.zeros(memory.size, bool)
            buffer.touched[verb][pattern.flat + offset] = True

    def _sample(self, pattern: Pattern) -> Sample:
        """Restrict a pattern to the sampled blocks."""
        batch = pattern.batch
        columns = np.flatnonzero(np.isin(batch.blocks, self._sampled)[batch.row])
        return Sample(batch.first + columns, pattern.mask.active[columns], pattern.wide[:, columns])


def _weight(statement: Statement, instructions: Counter[str]) -> int:
    """Return a statement's arithmetic instructions, or 1 if it only moves data."""
    loads = buffers_read(*roots_of(statement))
    if isinstance(statement, Store | Evaluate) or (isinstance(statement, Let) and loads):
        return max(1, instructions["arithmetic"])
    return instructions["arithmetic"]


def _scattering(mask: Mask, shape: LaunchShape) -> tuple[int, bool]:
    """Return `Lanes.spare` and `Lanes.interleaved` for one execution of a statement.

    A block's active threads are scattered if they have gaps along x.
    """
    active = mask.active.reshape(-1, shape.slots)
    rows = active[:, : shape.threads].reshape(len(active), -1, shape.block[0])
    runs = rows[..., 0] + (rows[..., 1:] & ~rows[..., :-1]).sum(axis=2)
    scattered = runs.max(axis=1) > 1
    warps = mask.active_warps.reshape(len(active), -1).sum(axis=1)
    threads = active.sum(axis=1)
    packed = -(-threads // WARP)
    return int((warps - packed)[scattered].sum()), bool(scattered[0] and threads[0] > warps[0])


def _needs_and_spacing(pattern: Pattern, offset: int) -> tuple[int, Spacing]:
    """Return the fewest sectors or passes that could serve an access, and its spacing."""
    rows, width = pattern.requests(offset)
    needed = int(minimum_cost(pattern.space, rows, width).sum())
    if pattern.space == "global":
        steps = gaps(rows)
        if 2 * (steps > width).sum() > steps.size:
            return needed, "apart"
        if 2 * (steps == width).sum() > steps.size:
            return needed, "adjacent"
    return needed, "other"


def _distinct(values: Array) -> Array:
    """Return the sorted distinct values.

    `np.unique` hashes them, which is ten times slower here.
    """
    ordered = np.sort(values)
    return np.asarray(ordered[np.diff(ordered, prepend=-1) > 0])
