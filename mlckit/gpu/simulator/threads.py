"""The threads of a launch, the bugs that they can have, and the cost of a warp's memory requests.

A request costs sectors in global memory, and passes over the banks in shared memory. Each cost
rule names its source. "The guide" is NVIDIA's CUDA C++ Best Practices Guide.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlckit.core.report import Dim3
from mlckit.gpu.records import WARP, Function, Statement
from mlckit.ir.records import Array

SECTOR_BYTES = 32  # the guide, "Coalesced Access to Global Memory"
BANKS = 32  # the guide, "Shared Memory and Memory Banks"
BANK_BYTES = 4
WIDEST_ACCESS = 16  # bytes, for one thread in one instruction


@dataclass(frozen=True)
class LaunchShape:
    """The grid and block extents of a launch.

    Threads are numbered through the whole grid, with each block padded to whole warps.
    """

    grid: Dim3
    block: Dim3

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @cached_property
    def slots(self) -> int:
        """The threads of one block, rounded up to whole warps."""
        return -(-self.threads // WARP) * WARP


class Mask:
    """The set of active threads in a batch."""

    def __init__(self, active: Array) -> None:
        self.active = active
        self.count = int(np.count_nonzero(active))
        self.full = self.count == active.size

    @cached_property
    def columns(self) -> Array:
        """The positions of the active threads."""
        return np.flatnonzero(self.active)

    @cached_property
    def active_warps(self) -> Array:
        """Whether each warp has an active thread."""
        return np.asarray(self.active.reshape(-1, WARP).any(axis=1))

    @cached_property
    def warps(self) -> int:
        return int(self.active_warps.sum())

    def take(self, value: Array) -> Array:
        """Select the active threads' columns from an array of shape (..., threads)."""
        return value if self.full else value[..., self.columns]

    def spread(self, value: Array) -> Array:
        """Undo `take`: give the inactive threads columns of zeros."""
        if self.full:
            return value
        wide = np.zeros((*value.shape[:-1], self.active.size), value.dtype)
        wide[..., self.columns] = value
        return wide


class Batch:
    """A range of whole blocks that run at once, with each thread's blockIdx and threadIdx."""

    def __init__(self, shape: LaunchShape, blocks: range) -> None:
        self.shape = shape
        self.blocks = blocks
        self.first = blocks.start * shape.slots  # the number of the first thread
        self.size = len(blocks) * shape.slots
        self.row, thread = np.divmod(np.arange(self.size), shape.slots)
        self.warps, self.lanes = np.divmod(thread, WARP)  # each thread's, within its block
        self.everyone = Mask(thread < shape.threads)
        self.indices: dict[str, Array] = {}
        for name, number, extents in (
            ("blockIdx", self.row + blocks.start, shape.grid),
            ("threadIdx", thread, shape.block),
        ):
            for axis, extent in zip("xyz", extents, strict=True):
                number, index = np.divmod(number, extent)  # x changes fastest
                self.indices[f"{name}.{axis}"] = index.astype(np.int32)


@dataclass(frozen=True)
class Actor:
    """One thread at one statement, with the verb for what it was doing, such as "reads"."""

    name: str  # such as "thread 3 of block (0, 1)"
    block: int
    thread: int  # within its block
    verb: str
    at: Statement
    event: int  # the statements that the kernel had run before this one
    phase: int  # barriers that its block had passed

    @property
    def line(self) -> int:
        return self.at.line


@dataclass(frozen=True)
class Vector:
    """The details of a misaligned access."""

    lanes: int
    itemsize: int
    alignment: int  # the alignment that its address needs, in bytes
    address: int  # in bytes, from the start of the allocation


@dataclass(frozen=True)
class Bug:
    """A bug that the simulator found in a kernel. Which fields are set depends on its kind."""

    kind: str  # a kind of finding, or a more specific kind that `gpu/program.py` explains
    kernel: Function
    actor: Actor
    buffer: str = ""
    index: int = 0  # into the flattened buffer
    size: int = 0
    other: Actor | None = None
    vector: Vector | None = None
    detail: str = ""
    indices: tuple[int, ...] = ()  # by axis, where one of them is out of bounds
    after_a_return: bool = False  # whether any thread had returned

    @property
    def identity(self) -> object:
        """The key for dropping repeats: kind and buffer, plus the line for a benign race."""
        return self.kind, self.buffer, self.kind == "benign-race" and self.actor.line

    @property
    def actors(self) -> list[Actor]:
        """The bug's two accesses in the order in which they ran, or its only access twice."""
        return sorted((self.actor, self.other or self.actor), key=lambda actor: actor.event)


class StopSimulation(Exception):
    """Ends a simulated run after a fatal bug has been recorded."""


def requests(addresses: Array, active: Array, itemsize: int) -> tuple[Array, int]:
    """Group byte addresses of shape (vector lanes, threads) into warp requests.

    Returns addresses of shape (requests, 32), with -1 for an idle thread, and the bytes that each
    address covers. Adjacent, aligned lanes of a vector share one instruction.
    """
    lanes = min(len(addresses), WIDEST_ACCESS // itemsize)
    while lanes > 1 and not _one_instruction(addresses[:, active], lanes, itemsize):
        lanes -= 1
    return np.where(active, addresses[::lanes], -1).reshape(-1, WARP), lanes * itemsize


def run_lengths(rows: Array, width: int) -> Array:
    """Return the length in bytes of each run of adjacent addresses within a request."""
    ordered, is_new = _distinct(rows)
    starts = is_new.copy()
    starts[:, 1:] &= (np.diff(ordered, axis=1) > width) | (ordered[:, :-1] < 0)
    return np.bincount(np.cumsum(starts[is_new]))[1:] * width


def gaps(rows: Array) -> Array:
    """Return the distance in bytes between the addresses of each pair of active, adjacent lanes."""
    return np.asarray(abs(np.diff(rows, axis=1))[(rows[:, 1:] >= 0) & (rows[:, :-1] >= 0)])


def bank_conflicts(rows: Array, width: int) -> Array:
    """Return each request's extra passes. Each distinct word in a bank takes one pass.

    Lanes that want the same word share a pass, which the guide calls broadcast and multicast.
    """
    words, first = _distinct(rows.reshape(-1, _lanes_per_pass(width)) // BANK_BYTES)
    places = np.arange(len(words))[:, None] * BANKS + words % BANKS
    depth = np.bincount(places[first], minlength=len(words) * BANKS).reshape(-1, BANKS).max(axis=1)
    return np.asarray(np.maximum(depth - 1, 0).reshape(len(rows), -1).sum(axis=1))


def request_costs(space: str, rows: Array, width: int) -> Array:
    """Return each request's sectors in global memory, or its bank conflicts in shared memory."""
    if space == "global":  # each sector is one transaction, according to the guide
        return np.asarray(_distinct(rows // SECTOR_BYTES)[1].sum(axis=1))
    return bank_conflicts(rows, width)


def minimum_cost(space: str, rows: Array, width: int) -> Array:
    """Return the fewest sectors, or passes over the banks, that could serve each request."""
    if space == "global":
        wanted = _distinct(rows)[1].sum(axis=1) * width
        return np.asarray(-(-wanted // SECTOR_BYTES))
    parts = rows.reshape(len(rows), -1, _lanes_per_pass(width))
    return np.asarray((parts >= 0).any(axis=2).sum(axis=1))


def _one_instruction(addresses: Array, lanes: int, itemsize: int) -> bool:
    """Return whether each group of `lanes` rows is adjacent and aligned, like a vector access."""
    if lanes & (lanes - 1) or len(addresses) % lanes:
        return False
    groups = addresses.reshape(-1, lanes, addresses.shape[1])
    aligned = not (groups[:, 0] % (lanes * itemsize)).any()
    return aligned and bool((np.diff(groups, axis=1) == itemsize).all())


def _distinct(values: Array) -> tuple[Array, Array]:
    """Sort each row. Also return a mask of the first occurrence of each value other than -1."""
    ordered = np.sort(values, axis=1)
    return ordered, np.diff(ordered, axis=1, prepend=-1) > 0


def _lanes_per_pass(width: int) -> int:
    """Return how many lanes the banks serve in one pass, for accesses of `width` bytes.

    Shared memory returns 128 bytes a cycle, so a load of 16 bytes for each lane takes four passes
    (NVIDIA's developer forum, topic 77228, for compute capability 7.x). That post also says that
    the passes are halved when lanes load the same address in pairs, which is not modelled.
    """
    return WARP // max(1, width // BANK_BYTES)
