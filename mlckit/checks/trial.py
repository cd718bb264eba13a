"""The inputs that a program is tried on, and how close to the reference it has to come."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlckit.checks.evidence import wrong_result
from mlckit.ir.program import Array, Module, Param, parameters, sample_sizes
from mlckit.report import Finding

Reference = Callable[..., Any]

_MAX_RELATIVE_ERROR = 0.1  # or a long float16 sum could never fail
_NUDGE = 2.0**-6
_NUDGES = 6
_EPSILONS = {"bfloat16": 2.0**-7}


def count_inputs(reference: Reference) -> int | None:
    """How many arrays the reference needs, if it says."""
    if isinstance(reference, np.ufunc):
        return reference.nin
    try:
        params = inspect.signature(reference).parameters.values()
    except (TypeError, ValueError):
        return None
    if any(param.kind is param.VAR_POSITIONAL for param in params):
        return None
    positional = [p for p in params if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(param.default is param.empty for param in positional)


def random_array(shape: Sequence[int], dtype: str, rng: np.random.Generator) -> Array:
    """Signed values, since positive ones hide a missing ReLU. Integers are small, and never 0."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind in "iu":
        signs = rng.choice([-1, 1], shape) if kind == "i" else 1
        return np.asarray(rng.integers(1, 10, shape) * signs, dtype)
    values = np.asarray(rng.standard_normal(shape, "float64" if dtype == "float64" else "float32"))
    for axis in range(values.ndim if values.ndim > 1 else 0):
        if shape[axis] >= 4:  # one row and one column all negative, for a maximum that starts at 0
            edge = np.moveaxis(values, axis, 0)[-1]
            edge[...] = -abs(edge)
    return values.astype(dtype)


def random_arrays(
    shapes: Sequence[Sequence[int]], params: Sequence[Param], seed: int
) -> list[Array]:
    rng = np.random.default_rng(seed)
    return [random_array(shape, p.dtype, rng) for shape, p in zip(shapes, params, strict=False)]


def random_inputs(module: Module, count: int, seed: int) -> list[Array]:
    return random_arrays(sample_sizes(module, count), parameters(module), seed)


def _is_float(array: Array) -> bool:
    return array.dtype.kind not in "iub"


def _epsilon(array: Array) -> float:
    return _EPSILONS.get(array.dtype.name) or float(np.finfo(array.dtype).eps)


def _nudge(array: Array, rng: np.random.Generator) -> Array:
    return np.asarray(array * (1 + _NUDGE * rng.choice([-1, 1], array.shape)), array.dtype)


def _evaluate(reference: Reference, inputs: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        result = reference(*(array.copy() for array in inputs))
    if result is None:
        raise TypeError(
            "The reference returned None. It should take the inputs and return the outputs."
        )
    several = isinstance(result, tuple) or (
        isinstance(result, list) and all(isinstance(part, np.ndarray) for part in result)
    )
    arrays = [np.asarray(part) for part in (result if several else [result])]
    if any(array.dtype.kind in "OUSc" for array in arrays):
        raise TypeError(
            f"The reference should return arrays of numbers, not {type(result).__name__}."
        )
    return arrays


@dataclass(frozen=True)
class Trial:
    reference: Reference
    inputs: list[Array]
    expected: list[Array]
    notes: tuple[str, ...] = ()

    @classmethod
    def given(cls, reference: Reference, inputs: Sequence[Array]) -> "Trial":
        return cls(reference, list(inputs), _evaluate(reference, inputs))

    @classmethod
    def drawn(cls, reference: Reference, inputs: Sequence[Array]) -> "Trial":
        """For random inputs, which may be made positive to suit the likes of log and sqrt."""
        trial = cls.given(reference, inputs)
        if trial._has_nan():
            positive = cls.given(reference, [np.asarray(abs(array)) for array in inputs])
            if not positive._has_nan():
                note = "The reference gives NaN on signed inputs, so positive ones were used."
                return cls(reference, positive.inputs, positive.expected, (note,))
        return trial

    def _has_nan(self) -> bool:
        return any(np.isnan(array).any() for array in self.expected if _is_float(array))

    def compare(
        self, names: Sequence[str], outputs: Sequence[Array], length: int, dtypes: Sequence[str]
    ) -> Iterator[Finding]:
        """Integers must be equal. Floats may differ by the rounding of a sum of that length.

        `dtypes` are those that the program calculates in. Inputs of other types are only read.
        """
        # A program cannot buy slack with loops that add nothing.
        length = min(length, max(1, sum(array.size for array in self.inputs)))
        rounded = [array for array in self.inputs if array.dtype.name in dtypes]
        for position, (name, got) in enumerate(zip(names, outputs, strict=True)):
            expected = self.expected[position].reshape(got.shape)
            if _is_float(got):
                epsilon = max(map(_epsilon, filter(_is_float, (*rounded, got, expected))))
                # Roundings have random signs, so n of them add up to about the root of n.
                relative = min(epsilon * (8 + 2 * math.sqrt(length)), _MAX_RELATIVE_ERROR)
                wrong, slack = self._float_errors(position, got, expected, relative)
            else:
                wrong, slack = np.asarray(got != expected), np.zeros(got.shape)
            if np.isnan(expected.astype(float)).all() and expected.size:
                message = (
                    f"The reference gives only NaN for {name}, so there is nothing to compare."
                )
                yield Finding("error", f"{message}\nPass inputs= that suit it.")
            elif wrong.any():
                yield wrong_result(name, got, expected, wrong, slack)

    def _float_errors(
        self, position: int, got: Array, expected: Array, relative: float
    ) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            have, want = got.astype(float), expected.astype(float)
            size = np.where(np.isfinite(want), abs(want), 0)
            # An element near 0 is usually a difference of typical ones, and carries their error.
            typical = np.median(size[size > 0]) if size.any() else 0.0
            slack = np.asarray(relative * (size + typical))
            same = (have == want) | (np.isnan(have) & np.isnan(want))
            error = np.where(same, 0, abs(have - want))
            wrong = np.asarray(~(error <= slack))
            if wrong.any() and (wrong.sum() < 8 or np.median((error / slack)[wrong]) < 1000):
                slack = slack + relative * self._sensitivity(position).reshape(got.shape)
                wrong = np.asarray(~(error <= slack))
        return wrong, np.asarray(slack)

    def _sensitivity(self, position: int) -> Array:
        """How far each element moves when the inputs are nudged: the size of what cancels in it."""
        rng = np.random.default_rng(0)
        expected = self.expected[position].astype(float)
        largest = np.zeros(expected.shape)
        for _ in range(_NUDGES):
            nudged = [_nudge(array, rng) if _is_float(array) else array for array in self.inputs]
            moved = abs(_evaluate(self.reference, nudged)[position].astype(float) - expected)
            largest = np.maximum(largest, np.where(np.isfinite(moved), moved, 0))
        return np.asarray(largest / _NUDGE)
