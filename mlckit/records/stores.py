"""A CPU function as TVM lowers it: what each statement computes, and the memory that it needs.

A nest shows a program as it was written. These records show what runs: a buffer has been shrunk to
the part that is in use at once, and a vectorized loop has become vectors or failed to.
"""

import math
from dataclasses import dataclass

from mlckit.records.nest import LoopKind

Inputs = tuple[int, ...]  # positions among the function's parameters


@dataclass(frozen=True)
class Scratch:
    name: str
    size: int  # in elements, at this case's sizes
    grows: bool  # whether a symbolic size can make it as large as one likes


@dataclass(frozen=True)
class Repeat:
    """A loop around a statement."""

    extent: int  # at most, at this case's sizes
    kind: LoopKind


@dataclass(frozen=True)
class Access:
    buffer: str
    is_scratch: bool
    inputs: Inputs  # that the buffer's values are computed from
    # For each loop around it, how many elements its first step moves the access. That is 0 only if
    # the index does not depend on the loop, and None if it is not a plain step, as in `i // 4`.
    strides: tuple[int | None, ...]


@dataclass(frozen=True)
class Operation:
    """One operation on floats."""

    name: str  # such as "Add", "Mul", "Max", "Cast" or "exp"
    dtype: str
    operands: tuple[Inputs, ...]  # what each is computed from


@dataclass(frozen=True)
class Store:
    """A statement that writes an element, or gives a float a name."""

    target: Access
    loads: tuple[Access, ...]
    operations: tuple[Operation, ...]
    loops: tuple[Repeat, ...]  # outermost first
    on_vectors: bool  # False too in a vectorized loop that TVM had to make serial

    @property
    def runs(self) -> int:
        """How often it runs at most, with each lane counted."""
        return math.prod(loop.extent for loop in self.loops)

    @property
    def in_parallel(self) -> bool:
        return any(loop.kind == "parallel" for loop in self.loops)


@dataclass(frozen=True)
class Lowered:
    stores: tuple[Store, ...]
    scratch: tuple[Scratch, ...]
    sum_dtypes: tuple[str, ...]  # the float types that hold a sum, or anything made from one
