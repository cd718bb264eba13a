"""Describes wrong values: where they are, the first few, and the pattern if there is one."""

import math
from collections.abc import Iterable, Iterator
from itertools import permutations

import numpy as np

from mlckit.ir.program import Array
from mlckit.report import ElementMap, Finding

_MAP_ROWS, _MAP_COLUMNS = 32, 64
_EXAMPLES = 3


def element(name: str, index: Iterable[object]) -> str:
    return f"{name}[{', '.join(map(str, index)) or '()'}]"


def wrong_result(name: str, got: Array, expected: Array, wrong: Array, slack: Array) -> Finding:
    lines = [f"{name} is wrong in {int(wrong.sum()):,} of {wrong.size:,} elements."]
    for index in _first(wrong):
        want, have = _tell_apart(expected[index], got[index])
        lines.append(f"{element(name, index)} should be {want}, but is {have}.")
    with np.errstate(all="ignore"):
        pattern = next(
            _patterns(name, got.astype(float), expected.astype(float), wrong, slack), None
        )
    lines.append(
        pattern or "Work out the first of these by hand, following the program step by step."
    )
    return Finding("wrong-result", "\n".join(lines), _map(name, wrong, "wrong"))


def unwritten_output(name: str, missing: Array) -> Finding:
    count = int(missing.sum())
    if count == missing.size:
        return Finding(
            "unwritten-output", f"Nothing writes the output {name}.\nStore the result in it."
        )
    region = _region(name, missing)
    examples = ", ".join(element(name, index) for index in _first(missing))
    return Finding(
        "unwritten-output",
        f"{count:,} of the {missing.size:,} elements of {name} are never written.\n"
        + (f"They are {region}.\n" if region else f"The first: {examples}.\n")
        + f"Check the loops' extents, and the indices of {name}, "
        f"against its shape {missing.shape}.",
        _map(name, missing, "never written"),
    )


def _first(mask: Array) -> list[tuple[int, ...]]:
    positions = np.flatnonzero(mask)[:_EXAMPLES]
    return [tuple(map(int, np.unravel_index(position, mask.shape))) for position in positions]


def _tell_apart(first: Array, second: Array) -> tuple[str, str]:
    """Both numbers, with as few digits as show the difference."""
    if first.dtype.kind in "iub" and second.dtype.kind in "iub":
        return str(first), str(second)
    pairs = [(f"{float(first):.{n}g}", f"{float(second):.{n}g}") for n in (4, 7, 17)]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def _box(mask: Array) -> list[slice]:
    """The smallest box around the marked elements."""
    spans = (
        np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        for axis in range(mask.ndim)
    )
    return [slice(int(span[0]), int(span[-1]) + 1) for span in spans]


def _region(name: str, mask: Array, filled: float = 1.0) -> str | None:
    """The marked elements as a slice, such as `C[:, 12:16]`, if they fill one."""
    box = _box(mask)
    if mask[tuple(box)].size == mask.size or mask[tuple(box)].mean() < filled:
        return None

    def spell(part: slice, size: int) -> str:
        if part.stop - part.start == size:
            return ":"
        return str(part.start) if part.stop - part.start == 1 else f"{part.start}:{part.stop}"

    return element(name, map(spell, box, mask.shape))


def _patterns(name: str, got: Array, expected: Array, wrong: Array, slack: Array) -> Iterator[str]:
    """Each pattern that fits, most telling first. One wrong element is no pattern."""

    def equals(candidate: Array, margin: float = 1.0) -> bool:
        return bool((abs(got - candidate) <= margin * slack.max()).all())

    if wrong.sum() < 2:
        return
    if got.ndim <= 4:
        for order in list(permutations(range(got.ndim)))[1:]:
            if equals(expected.transpose(order).reshape(got.shape)):
                yield (
                    "The result is transposed: "
                    f"it has the axes in the order {order}. Swap the indices."
                )
    if (
        (expected[wrong] == 0).all()
        and (got[wrong] < 0).all()
        and not (got[~wrong] < -slack.max()).any()
    ):
        yield "Only the negative values are wrong, and they should be 0. Is a ReLU (T.max) missing?"
    if (expected[wrong] < 0).all() and wrong[expected < -slack].all() and (expected > 0).any():
        yield (
            "Only the negative values are wrong. "
            "Look for a T.max or T.abs, or a maximum that starts at 0."
        )
    if (
        equals(abs(expected))
        or equals(-expected)
        or (not wrong.all() and equals(np.where(wrong, -expected, expected)))
    ):
        yield "The wrong elements have the right size but the opposite sign."
    if (got == got.flat[0]).all():
        yield (
            f"Every element is {got.flat[0]:.4g}. "
            f"The result never reaches {name}, or is overwritten."
        )
    if np.isnan(got[wrong]).all():
        yield (
            "The wrong elements are all NaN. Look for 0/0, "
            "the log or root of a negative, or an overflow."
        )
    if wrong.sum() >= 4:
        nonzero = expected != 0
        factor = float(np.median(got[nonzero] / expected[nonzero])) if nonzero.any() else 0.0
        if factor and equals(expected * factor, max(1.0, abs(factor))):
            yield f"Every element is {factor:.4g} times what it should be."
        offset = float(np.median(got - expected))
        if equals(expected + offset, 2.0):
            yield f"Every element is off by {offset:.4g}. Check the starting value."
        for axis, shift in ((a, s) for a in range(got.ndim) for s in (1, -1) if got.shape[a] > 2):
            agree = abs(got - np.roll(expected, shift, axis)) <= slack.max()
            if np.delete(agree, 0 if shift == 1 else -1, axis).all():
                yield (
                    f"The result is shifted by one along axis {axis}. "
                    "Check that index for a stray 1."
                )
    if tail := _wrong_tail(wrong):
        yield (
            f"Only the last tile is wrong: {tail}. "
            "Check what happens when the tile size does not divide the extent."
        )
    if region := _region(name, wrong, filled=0.5):
        yield f"All the wrong elements lie in {region}."


def _wrong_tail(wrong: Array) -> str | None:
    """Where everything is right up to some index on each axis, and little is right beyond it."""
    starts = {}
    for axis, size in enumerate(wrong.shape):
        share = wrong.mean(axis=tuple(other for other in range(wrong.ndim) if other != axis))
        start = int(np.flatnonzero(share < 0.7 * share.max()).max(initial=-1)) + 1
        if size / 2 <= start < size:
            starts[axis] = start
    body = wrong[tuple(slice(starts.get(axis)) for axis in range(wrong.ndim))]
    if not starts or body.any() or wrong.sum() < 0.3 * (wrong.size - body.size):
        return None
    return " and ".join(f"from index {start} on axis {axis}" for axis, start in starts.items())


def _map(name: str, mask: Array, meaning: str) -> ElementMap | None:
    """The last two axes at the first marked element, shrunk to fit."""
    if mask.size < 2:
        return None
    leading = _first(mask)[0][:-2]
    plane = np.atleast_2d(mask[leading])
    height, width = math.ceil(len(plane) / _MAP_ROWS), math.ceil(plane.shape[1] / _MAP_COLUMNS)
    cells = np.logical_or.reduceat(plane, np.arange(0, plane.shape[0], height), axis=0)
    cells = np.logical_or.reduceat(cells, np.arange(0, plane.shape[1], width), axis=1)
    caption = f"{element(name, [*leading, *[':'] * min(2, mask.ndim)])}, × = {meaning}"
    if height * width > 1:
        caption += f" (a cell stands for {height} × {width} elements)"
    return ElementMap(caption, tuple("".join(".x"[int(cell)] for cell in row) for row in cells))


def overrun(name: str, sanitized: bool) -> Finding:
    advice = (
        "The loops as written do not, so the compiler is at fault. Schedule them another way."
        if sanitized
        else "Run mk.check, with the sanitizer on, to see where."
    )
    return Finding("out-of-bounds", f"The compiled code writes outside {name}.\n{advice}")
