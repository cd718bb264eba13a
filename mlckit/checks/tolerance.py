"""How far a program's values may be from the reference's, and still be right."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from mlckit.records.params import Array

_EPSILONS = {"bfloat16": 2.0**-7}
_FLOAT32 = 2.0**-23
_MOST_IN_16_BITS, _MOST = 0.1, 0.01  # of a result that rounding may take


@dataclass(frozen=True)
class Tolerance:
    """A tolerance that the caller chose. It means what it does in `np.allclose`."""

    rtol: float
    atol: float

    @classmethod
    def of(cls, rtol: float | None, atol: float | None) -> "Tolerance | None":
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
                raise ValueError(f"{name} must be a number of 0 or more, not {value!r}.")
        return None if rtol is None and atol is None else cls(rtol or 0, atol or 0)

    def slack(self, expected: Array) -> Array:
        return np.asarray(self.atol + self.rtol * _size(expected))


@dataclass(frozen=True)
class Rounding:
    """The relative errors that a program's types account for."""

    stored: float  # from storing the result, in the program and in the reference
    piled_up: float  # from its arithmetic, along its reductions
    piled_up_in_float32: float  # the same, if none of that arithmetic were coarser than float32
    most: float  # past this, the result is lost, whatever the cause

    @classmethod
    def of(
        cls, results: Iterable[Array], calculated_in: Iterable[Array], length: int
    ) -> "Rounding":
        stored = max(_epsilon(array) for array in results if is_float(array))
        arithmetic = [_epsilon(array) for array in calculated_in if is_float(array)]
        step = max([min(stored, _FLOAT32), *arithmetic])
        # Roundings have random signs, so n of them add up to about the root of n.
        count = 8 + 2 * math.sqrt(length)
        most = _MOST_IN_16_BITS if max(stored, step) > _FLOAT32 else _MOST
        return cls(2 * stored, min(step * count, most), min(step, _FLOAT32) * count, most)


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "iub"


def _epsilon(array: Array) -> float:
    return _EPSILONS.get(array.dtype.name) or float(np.finfo(array.dtype).eps)


def _size(array: Array) -> Array:
    values = array.astype(float)
    return np.where(np.isfinite(values), abs(values), 0)


def scale_of(expected: Array, dtypes: Container[str]) -> Array:
    """What each element's error is measured against: its own size, plus a typical one's."""
    size = _size(expected)
    # An element near 0 is usually a difference of typical ones, and carries their error.
    typical = np.median(size[size > 0]) if size.any() else 0.0
    # Below its smallest normal number, a type's steps get no finer.
    floor = float(np.finfo("float16").smallest_normal) if "float16" in dtypes else 0.0
    return np.asarray(size + max(typical, floor))


def distance(first: Array, second: Array) -> Array:
    """How far apart each pair of elements is. Two NaNs are 0 apart; one is infinitely far."""
    with np.errstate(all="ignore"):
        one, other = first.astype(float), second.astype(float)
        if not (is_float(first) or is_float(second)):  # float64 cannot tell all int64s apart
            return np.where(first == second, 0, np.maximum(abs(one - other), 1))
        same = (one == other) | (np.isnan(one) & np.isnan(other))
        return np.where(same, 0, np.nan_to_num(abs(one - other), nan=np.inf, posinf=np.inf))
