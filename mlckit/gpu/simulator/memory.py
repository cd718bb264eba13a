"""The simulator's memory, and the detection of data races in it.

A race is two accesses to one element between barriers, by different threads, of which at least
one writes. Each access leaves a claim: one integer that encodes its thread and its event. It is
enough to keep each element's lowest and highest claim for each kind of access, because if those
have the same thread then there was no other. Atomics race with everything but other atomics.
Stores that all write one value are a benign race, since every order gives the same result.

Several buffers with different types may share the same bytes. Each is a `Memory`, and they share
one `ShadowMemory`, whose cells have the size of their smallest element.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlckit.gpu.records import WARP, Allocate, bytes_of
from mlckit.gpu.simulator.threads import SECTOR_BYTES, Batch, Mask, request_costs, requests
from mlckit.ir.records import Array

EVENTS = 2**30  # a claim is `thread * EVENTS + event`
READ, WRITE, ATOMIC = range(3)
_TOP = 2**62


SCOPES = ("warp", "warpgroup", "block", "kernel")  # of barriers, each wider than the one before
WARPGROUP = 4 * WARP
_MAX_PENDING = 1024
_PADDING = 16  # bytes, so that each copy of an allocation can be viewed as any type


@dataclass(frozen=True)
class Race:
    """Two conflicting claims on the cell at `index`."""

    index: int
    claims: tuple[int, int]
    accesses: tuple[int, int]  # READ, WRITE or ATOMIC; the first is not READ
    same_value: bool = False


class Claims:
    """The accesses to each cell since the last barrier of one scope.

    Threads in the same run of `group` threads are ordered by a narrower barrier, so they do not
    race.
    """

    def __init__(self, size: int, group: int) -> None:
        self.unit = group * EVENTS
        # 0 means no claim, so that untouched pages cost no memory. Lowest is kept as _TOP - claim.
        self.highest = np.zeros((3, size), np.int64)  # by the kind of access
        self.lowest = np.zeros((3, size), np.int64)
        self.changed = np.zeros(size, bool)  # written with more than one value
        self.start = size
        self.stop = 0
        self.accesses = set[int]()

    def refine(self, parts: int) -> None:
        """Split each cell into `parts` cells, which inherit its claims."""
        self.highest = self.highest.repeat(parts, axis=1)
        self.lowest = self.lowest.repeat(parts, axis=1)
        self.changed = self.changed.repeat(parts)
        self.start *= parts
        self.stop *= parts

    def add(self, indices: Array, span: tuple[int, int], claims: Array, access: int) -> None:
        """Record accesses. `span` is the lowest and highest of `indices`."""
        np.maximum.at(self.highest[access], indices, claims)
        np.maximum.at(self.lowest[access], indices, _TOP - claims)
        self.start = min(self.start, span[0])
        self.stop = max(self.stop, span[1] + 1)
        self.accesses.add(access)

    def note_values(self, indices: Array, replaces: Array, lost: Array) -> None:
        """Mark the cells that are written with more than one value. Call this before `add`.

        `replaces` marks the stores that change a cell, and `lost` those that a simultaneous store
        overwrote.
        """
        self.changed[indices[lost | (replaces & (self.highest[WRITE][indices] > 0))]] = True

    def races(self) -> Iterator[Race]:
        """Yield an example race for each pair of conflicting kinds of access."""
        for one, other in (WRITE, WRITE), (WRITE, READ), (ATOMIC, WRITE), (ATOMIC, READ):
            if not self.accesses >= {one, other}:
                continue
            lasts = self.highest[:, self.start : self.stop]
            both = self.start + np.flatnonzero((lasts[one] > 0) & (lasts[other] > 0))
            pairs = [(_TOP - self.lowest[one, both], self.highest[other, both])]
            if one != other:
                pairs.append((self.highest[one, both], _TOP - self.lowest[other, both]))
            for ours, theirs in pairs:
                racing = np.flatnonzero(ours // self.unit != theirs // self.unit)
                if not racing.size:
                    continue
                harmless = ~self.changed[both[racing]] & (one == other)
                n = racing[harmless.argmin()]
                claims = int(ours[n]), int(theirs[n])
                yield Race(int(both[n]), claims, (one, other), bool(harmless.all()))

    def release(self, synchronised: Array | None = None) -> None:
        """Forget all claims, or only those on cells whose highest thread is in `synchronised`."""
        where: slice | Array = slice(self.start, self.stop)
        accesses = self.accesses
        if synchronised is None:
            self.start = len(self.changed)
            self.stop = 0
            self.accesses = set()
        else:
            owners = self.highest[:, where].max(axis=0, initial=0) // EVENTS
            where = self.start + np.flatnonzero(np.isin(owners, synchronised))
        for access in accesses:
            self.highest[access, where] = self.lowest[access, where] = 0
        self.changed[where] = False


class ShadowMemory:
    """Tracks which cells of one allocation are defined, and which threads have accessed them."""

    def __init__(self, count: int, itemsize: int, defined: bool) -> None:
        self.itemsize = itemsize
        self.defined = np.full(count, defined)
        self.all_defined = defined
        self.unread: Array | None = None  # of an input, the elements that no thread has read
        self.used_by: Memory | None = None  # the first buffer that the running kernel touched
        self.claims: dict[str, Claims] = {}  # by the scope of the barrier that ends them
        self.pending: dict[tuple[Pattern, int], int] = {}  # reads, claimed only if there is a write

    def refine(self, itemsize: int) -> None:
        """Split the cells, if they are larger than `itemsize` bytes."""
        if itemsize >= self.itemsize:
            return
        parts = self.itemsize // itemsize
        self.itemsize = itemsize
        self.defined = self.defined.repeat(parts)
        for claims in self.claims.values():
            claims.refine(parts)
        if self.unread is not None:  # its mask no longer lines up, so take it all as read
            self.unread[...] = False
            self.unread = None

    def watch(self, batch: Batch, barriers: set[str], space: str) -> None:
        """Start detecting races, with one set of claims for each scope of barrier in the kernel."""
        ends = [*(scope for scope in SCOPES if scope in barriers), "kernel"]
        sizes = [1, *(threads_in(scope, batch) for scope in ends[:-1])]
        if space == "shared" and "block" in barriers:
            ends.pop()
        scopes = zip(ends, sizes, strict=False)
        self.claims = {end: Claims(self.defined.size, size) for end, size in scopes}

    def note_read(self, pattern: "Pattern", offset: int, event: int) -> None:
        """Queue a read. Most reads meet no write before the next barrier, and are never claimed."""
        self.pending[pattern, offset] = event
        if len(self.pending) > _MAX_PENDING:
            self._claim_reads()

    def synchronise(self, scope: str, threads: Array | None = None) -> Iterator[Race]:
        """Yield the races before a barrier, and clear the claims of `threads` (by default, all)."""
        ending = [c for end, c in self.claims.items() if SCOPES.index(end) <= SCOPES.index(scope)]
        is_written = any(claims.accesses - {READ} for claims in ending)
        if threads is not None or len(ending) < len(self.claims) or is_written:
            self._claim_reads()
        self.pending.clear()
        for claims in ending:
            yield from claims.races()
            claims.release(threads)

    def _claim_reads(self) -> None:
        """Record the queued reads as claims."""
        for (pattern, offset), event in self.pending.items():
            pattern.claim(offset, event, READ)
        self.pending.clear()


def threads_in(scope: str, batch: Batch) -> int:
    """Return the number of threads that a barrier of this scope synchronises."""
    return {"warp": WARP, "warpgroup": WARPGROUP, "block": batch.shape.slots}[scope]


class Memory:
    """A flat global or shared buffer. A shared one has a copy for each block of the batch."""

    def __init__(self, name: str, space: str, data: Array, defined: bool) -> None:
        self.name = name
        self.space = space
        self.data = data  # the whole allocation, as this buffer's type
        self.shadow = ShadowMemory(data.size, data.itemsize, defined)
        self.role = "scratch"
        self.size = data.size
        self.shape: tuple[int, ...] = (data.size,)  # only a parameter keeps its axes
        self.first = 0  # the position of its first element in `data`
        self.copies = 1
        self.whole = self  # the buffer that was allocated
        self._retyped: dict[tuple[str, str], Memory] = {}

    @classmethod
    def allocate(cls, new: Allocate, copies: int) -> "Memory":
        """Allocate an undefined buffer, with one copy for each of `copies` blocks."""
        padded = new.size + -new.size % (_PADDING // bytes_of(new.dtype))
        memory = cls(new.memory, new.space, np.zeros(padded * copies, new.dtype), defined=False)
        memory.size = new.size
        memory.shape = (new.size,)
        memory.copies = copies
        return memory

    def part(self, name: str, dtype: str, first_byte: int, size: int) -> "Memory":
        """Return a buffer over the same bytes, which starts `first_byte` bytes into this one."""
        itemsize = bytes_of(dtype)
        self.shadow.refine(itemsize)
        raw = self.whole.data.view(np.uint8)
        first, misaligned = divmod(self.first * self.data.itemsize + first_byte, itemsize)
        part = copy.copy(self)
        part.name = name
        part.data = raw[: raw.size - raw.size % itemsize].view(dtype)
        part.first = first
        part.size = 0 if misaligned else size
        part.shape = self.shape if itemsize == self.data.itemsize and size == self.size else (size,)
        part._retyped = {}
        return part

    def retyped(self, dtype: str) -> "Memory":
        """Return a cached view of this buffer as another type."""
        itemsize = bytes_of(dtype)
        user = self.shadow.used_by
        # Counts and pictures go by a buffer's name, so one name must mean one size of element.
        is_second = user is not None and user.name == self.name and user.data.itemsize != itemsize
        name = f"{self.name} as {dtype}" if is_second else self.name
        key = name, dtype
        if key not in self._retyped:
            size = self.size * self.data.itemsize // itemsize
            self._retyped[key] = self.part(name, dtype, 0, size)
        return self._retyped[key]

    def cells_of(self, indices: Array) -> Array:
        """Convert indices into `data` to the indices of their shadow cells."""
        parts = self.data.itemsize // self.shadow.itemsize
        return indices if parts == 1 else (indices[..., None] * parts + np.arange(parts)).ravel()

    def is_defined(self, indices: Array) -> Array:
        """Return whether each of these elements has been completely written."""
        defined = self.shadow.defined[self.cells_of(indices)]
        if defined.size == indices.size:
            return defined
        return np.asarray(defined.reshape(indices.size, -1).all(axis=1))

    def write(self, pattern: "Pattern", offset: int, value: Array, event: int) -> None:
        """Store values, mark them as defined, and record the write for race detection."""
        indices = pattern.flat + offset
        values = np.empty(pattern.indices.shape, self.data.dtype)
        values[...] = value
        unsigned = f"u{values.itemsize}"  # as bits, a NaN equals itself
        data = self.data.view(unsigned)
        new = values.ravel().view(unsigned)
        old = data[indices]
        data[indices] = new
        cells = self.cells_of(indices)
        self.shadow.defined[cells] = True
        replaces = old != new
        lost = data[indices] != new
        parts = cells.size // indices.size
        if parts > 1:
            replaces = replaces.repeat(parts)
            lost = lost.repeat(parts)
        for claims in self.shadow.claims.values():
            claims.note_values(cells, replaces, lost)
        pattern.claim(offset, event, WRITE)

    def claim(self, indices: Array, span: tuple[int, int], claims: Array, access: int) -> None:
        """Record accesses to these elements in the claims of every barrier scope."""
        parts = self.data.itemsize // self.shadow.itemsize
        if parts > 1:
            indices = self.cells_of(indices)
            claims = claims.repeat(parts)
            span = span[0] * parts, span[1] * parts + parts - 1
        for each in self.shadow.claims.values():
            each.add(indices, span, claims, access)


class Pattern:
    """The elements that the active threads access, apart from an offset that they all share.

    In a loop usually only the offset changes, so the indices and their costs are computed once.
    """

    def __init__(
        self, memory: Memory, batch: Batch, mask: Mask, start: Array, steps: tuple[int, ...]
    ):
        self.memory = memory
        self.space = memory.space
        self.itemsize = memory.data.itemsize
        self.batch = batch
        self.mask = mask
        self.start = start  # kept alive, since its identity is the key to this pattern
        self.wide = start + np.array(steps, np.intp)[:, None] + np.zeros(batch.size, np.intp)
        self.own = mask.take(self.wide)  # a row for each lane, and a column for each active thread
        self.low = int(self.own.min())
        self.high = int(self.own.max())
        stride = memory.data.size // memory.copies  # from one block's copy to the next
        self.reach = memory.data.size - stride
        indices = self.own + memory.first if memory.first else self.own
        if self.reach:
            indices = indices + mask.take(batch.row) * stride
        self.indices = indices[0] if len(indices) == 1 else indices
        self.flat = indices.ravel()
        self._costs: dict[int, tuple[int, ...]] = {}

    def claim(self, offset: int, event: int, access: int) -> None:
        """Record the access for race detection. `access` is READ, WRITE or ATOMIC."""
        first = offset + self.memory.first
        span = self.low + first, self.high + first + self.reach
        self.memory.claim(self.flat + offset, span, self.claims + event, access)

    @cached_property
    def threads(self) -> Array:
        """The number of the thread that accesses each element of `flat`."""
        return np.tile(self.batch.first + self.mask.columns, len(self.own))

    @cached_property
    def claims(self) -> Array:
        """The claim of each element of `flat`, before the event is added."""
        return self.threads * EVENTS

    def requests(self, offset: int) -> tuple[Array, int]:
        """Return byte addresses of shape (requests, 32), and the bytes that each one covers."""
        addresses = (self.wide + offset) * self.itemsize
        return requests(addresses, self.mask.active, self.itemsize)

    def phase(self, offset: int) -> int:
        """Return the offset's position within a sector, which is all that affects the cost."""
        return offset * self.itemsize % SECTOR_BYTES

    def cost(self, offset: int) -> tuple[int, ...]:
        """Return the access's numbers of elements, requests, sectors and bank conflicts."""
        phase = self.phase(offset)
        if phase not in self._costs:
            rows, width = self.requests(offset)
            made = int((rows.max(axis=1) >= 0).sum())
            total = int(request_costs(self.space, rows, width).sum())
            costs = (total, 0) if self.space == "global" else (0, total)
            self._costs[phase] = self.flat.size, made, *costs
        return self._costs[phase]


@dataclass
class Registers:
    """A local buffer. `data` and `undefined` have the shape (elements, threads)."""

    name: str
    dtype: str
    data: Array
    undefined: Array
    clean: list[bool]  # the rows known to be defined in every thread


@dataclass
class Fragments:
    """A buffer of tensor-core fragments. Once used, `data` is (warps, fragments, rows, columns)."""

    name: str
    scope: str
    data: Array
    defined: Array  # by warp and matrix; empty until the first use gives the matrices a shape

    def cut_into(self, shape: tuple[int, int]) -> None:
        """Divide the buffer into matrices of this shape, on its first use."""
        if not self.defined.size:
            count = max(1, self.data.shape[1] // math.prod(shape))
            self.data = np.zeros((len(self.data), count, *shape), self.data.dtype)
            self.defined = np.zeros(self.data.shape[:2], bool)


@dataclass(frozen=True)
class Copy:
    """An unfinished asynchronous copy, with the thread and the commit group of each element."""

    memory: Memory
    indices: Array  # into `memory.data`
    columns: Array
    groups: Array
    event: int
