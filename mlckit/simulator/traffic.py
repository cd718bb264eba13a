"""What a warp's access costs: sectors of global memory, and passes over shared memory's banks."""

import numpy as np

from mlckit.records.launches import WARP
from mlckit.records.params import Array

SECTOR_BYTES = 32
BANKS, BANK_BYTES = 32, 4
_WIDEST_ACCESS = 16  # bytes, for one thread in one instruction


def requests(addresses: Array, active: Array, itemsize: int) -> tuple[Array, int]:
    """Byte addresses as rows of 32, with -1 for an idle thread; and the bytes that each one takes.

    `addresses` has a row for each lane of a vector. Aligned neighbours share an instruction.
    """
    lanes = min(len(addresses), _WIDEST_ACCESS // itemsize)
    while lanes > 1 and not _one_instruction(addresses[:, active], lanes, itemsize):
        lanes -= 1
    return np.where(active, addresses[::lanes], -1).reshape(-1, WARP), lanes * itemsize


def _one_instruction(addresses: Array, lanes: int, itemsize: int) -> bool:
    if lanes & (lanes - 1) or len(addresses) % lanes:
        return False
    groups = addresses.reshape(-1, lanes, addresses.shape[1])
    aligned = not (groups[:, 0] % (lanes * itemsize)).any()
    return aligned and bool((np.diff(groups, axis=1) == itemsize).all())


def _distinct(values: Array) -> tuple[Array, Array]:
    """Each row sorted, and a mark on the first of each value that is not idle."""
    ordered = np.sort(values, axis=1)
    return ordered, np.diff(ordered, axis=1, prepend=-1) > 0


def sectors(rows: Array) -> Array:
    """How many sectors each request touches."""
    return np.asarray(_distinct(rows // SECTOR_BYTES)[1].sum(axis=1))


def runs(rows: Array, width: int) -> Array:
    """The bytes in each run of neighbouring addresses that one request touches."""
    ordered, is_new = _distinct(rows)
    starts = is_new.copy()
    starts[:, 1:] &= (np.diff(ordered, axis=1) > width) | (ordered[:, :-1] < 0)
    return np.bincount(np.cumsum(starts[is_new]))[1:] * width


def lanes_at_once(width: int) -> int:
    """The banks serve accesses of 8 and 16 bytes half a warp and a quarter of a warp at a time."""
    return WARP // max(1, width // BANK_BYTES)


def bank_conflicts(rows: Array, width: int) -> Array:
    """Each request's extra passes. Each different word in a bank takes one; equal words share."""
    words, first = _distinct(rows.reshape(-1, lanes_at_once(width)) // BANK_BYTES)
    places = np.arange(len(words))[:, None] * BANKS + words % BANKS
    depth = np.bincount(places[first], minlength=len(words) * BANKS).reshape(-1, BANKS).max(axis=1)
    return np.asarray(np.maximum(depth - 1, 0).reshape(len(rows), -1).sum(axis=1))


def costs(space: str, rows: Array, width: int) -> Array:
    """Each request's sectors in global memory, or its bank conflicts in shared memory."""
    return sectors(rows) if space == "global" else bank_conflicts(rows, width)
