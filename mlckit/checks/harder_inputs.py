"""Inputs for a program that has passed on ordinary ones: wide integers, and large floats."""

import math
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from mlckit.checks.comparison import Outputs, TestCase
from mlckit.checks.tolerance import is_float
from mlckit.ir.uses import Use, Uses
from mlckit.records.elements import element, first_marked
from mlckit.records.findings import Finding
from mlckit.records.params import Array

_SHARES_OF_THE_BITS = (1, 0.85, 0.7, 0.5)  # tried in turn, until the results fit their type
_EXACT_IN_ANY_FLOAT = 11  # bits, with the sign; bfloat16 apart
_EXACT_IN_FLOAT64 = 53
_SPARE_BITS = 4
_ENOUGH_RESULTS = 4096
_MAX_DRAWS = 64
_SECONDS = 0.1  # for all the draws, by a rough estimate
_FACTORS = (100, 30, 10)
_EXP = "T.exp overflows past 88 in float32, and past 11 in float16. Take the maximum off first."
_FLOAT16 = "float16 ends at 65,504. Keep sums and products in float32."


def with_wide_integers(
    case: TestCase, uses: Sequence[Use], outputs: Outputs
) -> list[list[TestCase]]:
    """Several draws for a small program, so that a bug in one result of hundreds shows."""
    results = max(1, sum(array.size for array in outputs.arrays))
    draws = min(
        _MAX_DRAWS, _ENOUGH_RESULTS // results, int(_SECONDS / max(outputs.rough_seconds, 1e-4))
    )
    drawn = (_wide_draw(case, uses, outputs, number) for number in range(max(1, draws)))
    return list(takewhile(bool, drawn))


def _wide_draw(
    case: TestCase, uses: Sequence[Use], outputs: Outputs, number: int
) -> list[TestCase]:
    """Cases on one set of integers that use their types' bits. A program must agree with either.

    In the second the reference works in int64, since NumPy's own arithmetic can overflow too.
    """
    integers = [a for a in (*case.inputs, *outputs.arrays) if a.dtype.kind in "iu"]
    room = min(8 * max((array.itemsize for array in integers), default=0), _EXACT_IN_FLOAT64)
    room -= _SPARE_BITS + math.ceil(math.log2(max(1, outputs.reduction_length)))
    pairs = list(zip(case.inputs, uses, strict=False))
    bits = [0 if n in case.fixed else _bits_to_use(*pair, room) for n, pair in enumerate(pairs)]
    for share in _SHARES_OF_THE_BITS if any(bits) and len(pairs) == len(case.inputs) else ():
        rng = np.random.default_rng((case.seed or 0) + number)
        inputs = [
            _draw(array, int(count * share), rng) if count * share > 4 else array
            for array, count in zip(case.inputs, bits, strict=True)
        ]
        if (wide := case.on(inputs)) and fits_outputs(wide, outputs):
            in_int64 = wide.on(
                [
                    array.astype("int64") if count and not use.as_bits else array
                    for array, count, (_, use) in zip(inputs, bits, pairs, strict=True)
                ]
            )
            return [wide, in_int64] if in_int64 else [wide]
    return []


def _bits_to_use(array: Array, use: Use, room: int) -> int:
    """How wide an input can be drawn, or 0 to leave it. Sums and products must fit in `room`."""
    if array.dtype.kind not in "iu" or not array.ndim or use.steers or use.index_range:
        return 0
    if use.as_bits or array.itemsize <= 2:
        return 8 * array.itemsize
    bits = min(8 * array.itemsize, room // 2 if use.multiplied else room)
    return min(bits, _EXACT_IN_ANY_FLOAT) if use.as_float else bits


def _draw(like: Array, bits: int, rng: np.random.Generator) -> Array:
    """Integers of this many bits. None is 0, or the lowest, which has no opposite to divide to."""
    most = 2 ** (bits - (like.dtype.kind == "i")) - 1
    values = rng.integers(-most * (like.dtype.kind == "i"), most, like.shape, like.dtype, True)
    return np.where(values == 0, 1, values).astype(like.dtype)


def fits_outputs(case: TestCase, outputs: Outputs) -> bool:
    """Whether the program's outputs can hold the expected values, floats with room to spare."""
    for expected, got in zip(case.expected, outputs.arrays, strict=True):
        values = expected.astype(float)
        high = float(np.finfo("float16" if got.dtype == "float16" else "float32").max) / 4
        low = -high
        if got.dtype.kind in "iu":
            low, high = np.iinfo(got.dtype).min, np.iinfo(got.dtype).max
        if not ((low <= values) & (values <= high)).all():
            return False
    return True


def ways_to_overflow(uses: Uses, outputs: Outputs) -> list[str]:
    """Advice on each way in which the program's floats could overflow on likely inputs."""
    return [_EXP] * uses.takes_exp + [_FLOAT16] * ("float16" in outputs.arithmetic)


def with_large_floats(case: TestCase, outputs: Outputs) -> TestCase | None:
    """The case with its floats scaled up, as far as the reference copes with them."""
    scaled = [is_float(a) and a.ndim > 0 and n not in case.fixed for n, a in enumerate(case.inputs)]
    for factor in _FACTORS if any(scaled) else ():
        pairs = zip(case.inputs, scaled, strict=True)
        large = case.on([(a * factor).astype(a.dtype) if chosen else a for a, chosen in pairs])
        if large and fits_outputs(large, outputs):
            return large
    return None


def overflow(large: TestCase, outputs: Outputs, ways: Sequence[str]) -> Finding | None:
    """The warning for results that large inputs turn into NaN or infinity, or mostly into 0."""
    for name, array, wanted in zip(outputs.names, outputs.arrays, large.expected, strict=True):
        got, expected = array.astype(float), wanted.astype(float).reshape(array.shape)
        lost, sizeable = ~np.isfinite(got), abs(expected) > 0.01 * abs(expected).max(initial=0)
        if not lost.any() and 2 * (sizeable & (got == 0)).sum() > sizeable.sum():
            lost = sizeable & (got == 0)  # as after dividing by infinity
        if lost.any():
            reach = max(abs(a.astype(float)).max(initial=0) for a in large.inputs if is_float(a))
            first = first_marked(lost)[0]
            return Finding(
                "overflow",
                f"On inputs as large as {reach:.3g}, {name} loses "
                f"{int(lost.sum()):,} of {lost.size:,} elements. The reference does not.",
                f"{element(name, first)} should be {expected[first]:.4g}, but is {got[first]:g}.",
                "\n".join(ways),
            )
    return None
