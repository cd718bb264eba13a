"""Arrays that record how a NumPy answer uses them: an element at a time, or whole."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlckit.records.params import Array

# These calculate with whole arrays, but not always through a ufunc.
_CALCULATING = (
    *("dot", "vdot", "inner", "outer", "tensordot", "einsum", "multi_dot"),
    *("correlate", "convolve"),
)


@dataclass
class Usage:
    reads: int = 0  # of single elements
    operations: list[str] = field(default_factory=list)  # on whole arrays, each named once

    def watch(self, array: Array) -> Array:
        watched = array.view(_Watched)
        watched.usage = self
        return watched

    def note(self, operation: str) -> None:
        if operation not in self.operations:
            self.operations.append(operation)


class _Watched(np.ndarray[Any, Any]):
    """An input. Its rows, its transpose and its copies report to the same Usage."""

    usage: Usage

    def __array_finalize__(self, source: Any) -> None:
        self.usage = getattr(source, "usage", None) or Usage()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if not isinstance(item, np.ndarray):
            self.usage.reads += 1
        return item

    def item(self, *index: Any) -> Any:
        self.usage.reads += 1
        return super().item(*index)

    def tolist(self) -> Any:
        self.usage.reads += self.size
        return super().tolist()

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other, out)

    def __array_ufunc__(self, ufunc: Any, method: Any, *operands: Any, **options: Any) -> Any:
        self.usage.note(ufunc.__name__)
        if "where" in options:
            options["where"] = _plain(options["where"])
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        return getattr(ufunc, method)(*map(_plain, operands), **options)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ in _CALCULATING:
            self.usage.note(func.__name__)
        return super().__array_function__(func, types, args, kwargs)


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, _Watched) else value
