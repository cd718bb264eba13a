"""Arrays that `kernel.bind` keeps, so that each is copied to a device once and not at each call."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlckit.records.params import Array

_numbers = itertools.count()


@dataclass
class Keeping:
    number: int  # names the array in a device's process
    is_state: bool = False  # a model writes to it, and its next call sees that
    forms: dict[str, Any] = field(default_factory=dict)  # such as its copy on the device
    was_sent: bool = False


_keepings: dict[int, Keeping] = {}  # by the array's id, for as long as it lives


def keep(array: Array, is_state: bool = False) -> Array:
    """Mark an array from `arrays.allocate`, which only kernels may change from now on."""
    _keepings[id(array)] = Keeping(next(_numbers), is_state)
    weakref.finalize(array, _keepings.pop, id(array))
    return array


def keeping(array: Array) -> Keeping | None:
    return _keepings.get(id(array))


def is_unchanging(array: Array) -> bool:
    return (kept := keeping(array)) is not None and not kept.is_state


def living_numbers() -> list[int]:
    return [kept.number for kept in list(_keepings.values())]


def on_device(array: Array, form: str, upload: Callable[[Array], Any]) -> Any:
    """The result of `upload(array)`, which for a kept array is made only once."""
    if (kept := _keepings.get(id(array))) is None:
        return upload(array)
    if form not in kept.forms:
        kept.forms[form] = upload(array)
    return kept.forms[form]


def known_forms(arrays: Sequence[Array], form: str) -> list[Any]:
    """What `on_device` has already made of each array, or None."""
    return [kept and kept.forms.get(form) for kept in map(_keepings.get, map(id, arrays))]


def for_a_trial(arrays: Sequence[Array]) -> list[Array]:
    """The same arrays, for a run that must leave a model's state as it was."""
    return [a.view() if (kept := keeping(a)) and kept.is_state else a for a in arrays]
