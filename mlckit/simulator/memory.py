"""Global and shared memory: the values, which of them are defined, and who has touched them."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mlckit.records.findings import Unsupported
from mlckit.records.launches import WARP
from mlckit.records.params import Array
from mlckit.simulator import traffic
from mlckit.simulator.races import EVENTS, READ, WRITE, Claims, Clash
from mlckit.simulator.threads import Batch, Mask

_MAX_PENDING = 1024


class Memory:
    """A flat buffer. Shared memory holds one copy for each block of a batch, end to end."""

    def __init__(self, name: str, space: str, data: Array, defined: bool, copies: int = 1) -> None:
        self.name, self.space, self.data, self.copies = name, space, data, copies
        self.defined = np.full(data.size, defined)
        self.all_defined = defined
        self.role = "scratch"
        self.shape: tuple[int, ...] = (self.size,)  # only a parameter keeps its axes
        self.unread: Array | None = None  # of an input, the elements that no thread has read
        self.in_use = False  # whether the running kernel has touched it
        self.claims: dict[str, Claims] = {}  # by what ends them: "warp", "block" or "kernel"
        self.pending: dict[tuple[Pattern, int], int] = {}  # reads, which matter only beside a write

    @property
    def size(self) -> int:
        return self.data.size // self.copies

    def retype(self, dtype: np.dtype[np.generic]) -> None:
        """Take the same bytes for another type. TVM reuses scratch memory in this way."""
        old, new = self.data.itemsize, dtype.itemsize
        if old != new:
            spare = -self.size * old % new
            if self.in_use or (spare and self.role != "scratch"):
                raise Unsupported(f"{self.name}, which holds elements of different sizes")
            rows = self.data.view(np.uint8).reshape(self.copies, -1)
            defined = self.defined.repeat(old).reshape(rows.shape)
            if spare:
                rows, defined = (np.pad(a, [(0, 0), (0, spare)]) for a in (rows, defined))
            self.data = rows.reshape(-1)
            if self.unread is not None:  # its mask no longer lines up, so take it all as read
                self.unread[...] = False
                self.unread = None
            self.defined = np.asarray(defined.reshape(-1, new).all(axis=1))
            self.all_defined = bool(self.defined.all())
        self.data = self.data.view(dtype)

    def watch(self, batch: Batch, barriers: frozenset[str]) -> None:
        """Start looking for races. Each kind of barrier orders a wider group of threads."""
        groups = {"warp": WARP, "block": batch.shape.slots}
        ends = [*(scope for scope in groups if scope in barriers), "kernel"]
        sizes = [1, *(groups[scope] for scope in ends[:-1])]
        if self.space == "shared" and "block" in barriers:
            ends.pop()
        strict = self.role != "scratch"  # threads may all fill a cache with the same values
        scopes = zip(ends, sizes, strict=False)
        self.claims = {end: Claims(self.data.size, size, strict) for end, size in scopes}

    def note_read(self, pattern: "Pattern", offset: int, event: int) -> None:
        self.pending[pattern, offset] = event
        if len(self.pending) > _MAX_PENDING:
            self._claim_reads()

    def write(self, pattern: "Pattern", offset: int, value: Array, event: int) -> None:
        data, indices, span = self.data, pattern.flat + offset, pattern.span(offset)
        values = np.empty(pattern.indices.shape, data.dtype)
        values[...] = value
        values, old = values.ravel(), data[indices]
        data[indices] = values
        self.defined[indices] = True
        for claims in self.claims.values():
            if not claims.strict:
                claims.note_values(indices, old != values, data[indices] != values)
        self.claim(indices, span, pattern.claims + event, WRITE)

    def claim(self, indices: Array, span: tuple[int, int], claims: Array, access: int) -> None:
        for each in self.claims.values():
            each.add(indices, span, claims, access)

    def synchronise(self, scope: str, threads: Array | None = None) -> Iterator[Clash]:
        """Pass a barrier, for these threads or for all, and yield the races that came before it."""
        order = ("warp", "block", "kernel")
        ending = [c for end, c in self.claims.items() if order.index(end) <= order.index(scope)]
        if threads is not None or len(ending) < len(self.claims) or any(c.written for c in ending):
            self._claim_reads()
        self.pending.clear()
        for claims in ending:
            yield from claims.clashes()
            claims.release(threads)

    def _claim_reads(self) -> None:
        for (pattern, offset), event in self.pending.items():
            self.claim(pattern.flat + offset, pattern.span(offset), pattern.claims + event, READ)
        self.pending.clear()


class Pattern:
    """The elements that the active threads touch, apart from an offset that they all share.

    Inside a loop it is usually only the offset that moves, so the rest is worked out once.
    """

    def __init__(
        self, memory: Memory, batch: Batch, mask: Mask, start: Array, steps: tuple[int, ...]
    ):
        self.space, self.itemsize = memory.space, memory.data.itemsize
        self.batch, self.mask = batch, mask
        self.start = start  # kept alive, since its identity is the key to this pattern
        self.wide = start + np.array(steps, np.intp)[:, None] + np.zeros(batch.size, np.intp)
        self.own = mask.take(self.wide)  # a row for each lane, and a column for each active thread
        self.low, self.high = int(self.own.min()), int(self.own.max())
        self.reach = (memory.copies - 1) * memory.size
        indices = self.own + mask.take(batch.row) * memory.size if self.reach else self.own
        self.indices = indices[0] if len(indices) == 1 else indices
        self.flat = indices.ravel()
        self._costs: dict[int, tuple[int, int, int]] = {}

    def span(self, offset: int) -> tuple[int, int]:
        return self.low + offset, self.high + offset + self.reach

    @cached_property
    def threads(self) -> Array:
        """The number of the thread behind each of `flat`."""
        return np.tile(self.batch.first + self.mask.columns, len(self.own))

    @cached_property
    def claims(self) -> Array:
        return self.threads * EVENTS

    def requests(self, offset: int) -> tuple[Array, int]:
        addresses = (self.wide + offset) * self.itemsize
        return traffic.requests(addresses, self.mask.active, self.itemsize)

    def phase(self, offset: int) -> int:
        """All of an offset that matters to a cost: moving by whole sectors changes none."""
        return offset * self.itemsize % traffic.SECTOR_BYTES

    def cost(self, offset: int) -> tuple[int, int, int]:
        """Requests, sectors and bank conflicts."""
        if (phase := self.phase(offset)) not in self._costs:
            rows, width = self.requests(offset)
            made = int((rows.max(axis=1) >= 0).sum())
            total = int(traffic.costs(self.space, rows, width).sum())
            self._costs[phase] = (made, total, 0) if self.space == "global" else (made, 0, total)
        return self._costs[phase]
