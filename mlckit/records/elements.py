"""Says where some elements of an array lie: by index, as a slice, or as a map."""

import math
from collections.abc import Iterable

import numpy as np

from mlckit.records.findings import ElementMap
from mlckit.records.params import Array

_MAP_ROWS, _MAP_COLUMNS = 32, 64
_EXAMPLES = 3
_LISTED = 9  # a 3 × 3 stencil


def element(name: str, index: Iterable[object]) -> str:
    return f"{name}[{', '.join(map(str, index)) or '()'}]"


def first_marked(mask: Array) -> list[tuple[int, ...]]:
    positions = np.flatnonzero(mask)[:_EXAMPLES]
    return [tuple(map(int, np.unravel_index(position, mask.shape))) for position in positions]


def _box(mask: Array) -> list[slice]:
    """The smallest box around the marked elements."""
    spans = (
        np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        for axis in range(mask.ndim)
    )
    return [slice(int(span[0]), int(span[-1]) + 1) for span in spans]


def region_of(name: str, mask: Array, filled: float = 1.0) -> str | None:
    """The marked elements as a slice, such as `C[:, 12:16]`, if they fill one."""
    box = _box(mask)
    if mask[tuple(box)].size == mask.size or mask[tuple(box)].mean() < filled:
        return None
    return sliced(name, box, mask.shape)


def sliced(name: str, box: Iterable[slice], shape: Iterable[int]) -> str:
    def spell(part: slice, size: int) -> str:
        if part.step not in (None, 1):
            return f"{part.start}:{part.stop}:{part.step}"
        if part.stop - part.start == size:
            return ":"
        return str(part.start) if part.stop - part.start == 1 else f"{part.start}:{part.stop}"

    return element(name, map(spell, box, shape))


def some_elements(name: str, mask: Array) -> str:
    """The marked elements as a slice, such as `A[0, 1:8:2]`, or else the first few of them."""
    marked = np.argwhere(mask)
    if not len(marked):
        return f"no element of {name}"
    axes = [np.unique(indices) for indices in marked.T]
    steps = [set(np.diff(indices).tolist()) or {1} for indices in axes]
    if math.prod(map(len, axes)) == len(marked) and all(len(each) == 1 for each in steps):
        box = [slice(int(i[0]), int(i[-1]) + 1, min(s)) for i, s in zip(axes, steps, strict=True)]
        return sliced(name, box, mask.shape)
    listed = [element(name, index) for index in marked[:_LISTED]]
    more = f" and {len(marked) - _LISTED:,} more" if len(marked) > _LISTED else ""
    return ", ".join(listed) + more


def element_map(name: str, mask: Array, meaning: str) -> ElementMap | None:
    """Draw the 2-D slice that holds the first marked element, shrunk to fit."""
    if mask.size < 2:
        return None
    leading = first_marked(mask)[0][:-2]
    plane = np.atleast_2d(mask[leading])
    height, width = math.ceil(len(plane) / _MAP_ROWS), math.ceil(plane.shape[1] / _MAP_COLUMNS)
    cells = np.logical_or.reduceat(plane, np.arange(0, plane.shape[0], height), axis=0)
    cells = np.logical_or.reduceat(cells, np.arange(0, plane.shape[1], width), axis=1)
    caption = f"{element(name, [*leading, *[':'] * min(2, mask.ndim)])}, × = {meaning}"
    if height * width > 1:
        caption += f" (a cell stands for {height} × {width} elements)"
    return ElementMap(caption, tuple("".join(".x"[int(cell)] for cell in row) for row in cells))
