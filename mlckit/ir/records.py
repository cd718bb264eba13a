"""Plain, frozen records of a TensorIR function. Nothing here imports TVM.

A `Nest` has one `Row` for each line of a function's loop nest, as `mk.show` prints it. The stepper
compares nests, and an exercise's requirements ask questions of them. A `Param` describes one
parameter of a function.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

LoopKind = Literal["serial", "parallel", "vectorized", "unrolled", "thread"]
AxisKind = Literal["spatial", "reduce", "scan", "opaque"]


Array = NDArray[Any]
Shape = tuple[int | str, ...]  # a string is a symbolic size, such as "n + 1"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One line of a loop nest. `depth` is its level of indentation."""

    id: str  # the same for as long as this loop, block or buffer lives in a schedule
    depth: int
    around: tuple[str, ...]  # the ids of the enclosing loops, outermost first


@dataclass(frozen=True, kw_only=True)
class Buffer(Row):
    """A parameter or a scratch buffer."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str
    scope: str
    role: Literal["input", "output", "scratch"]


@dataclass(frozen=True, kw_only=True)
class Loop(Row):
    """A `for` loop. `thread` is the GPU axis that it is bound to, such as "threadIdx.x"."""

    name: str
    extent: int | str
    bounds: str  # the arguments of `range`
    kind: LoopKind
    thread: str | None
    annotations: tuple[str, ...]
    indexes: frozenset[tuple[str, int]] = field(compare=False)  # (buffer, dimension) pairs
    # Its original loops, which give it its colour.
    families: tuple[int, ...] = field(default=(), compare=False)


@dataclass(frozen=True, kw_only=True)
class Block(Row):
    """The header of a block. `reads` and `writes` hold the names of buffers."""

    name: str
    annotations: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    has_init: bool
    is_copy: bool = field(default=False, compare=False)  # it only copies one element


@dataclass(frozen=True, kw_only=True)
class Axis(Row):
    """An axis of a block. `binding` is its value in terms of the loops, such as "i_0 * 8 + i_1"."""

    block: str
    name: str
    kind: AxisKind
    extent: int | str
    binding: str
    loops: tuple[str, ...]  # the loops in the binding, from the largest stride to the smallest


@dataclass(frozen=True, kw_only=True)
class Statement(Row):
    """Any other line, such as a store or a condition."""

    text: str
    node: int = field(default=0, compare=False)  # the identity of TVM's statement


@dataclass(frozen=True)
class Nest:
    """The loop nest of one function, as a flat list of rows in program order."""

    name: str
    rows: tuple[Row, ...]
    is_tirx: bool = False  # whether it is a kernel written thread by thread

    @property
    def loops(self) -> dict[str, Loop]:
        """Every loop, by its id."""
        return {row.id: row for row in self.rows if isinstance(row, Loop)}

    @cached_property
    def parents(self) -> dict[str, Row | None]:
        """The row under which each row is indented, by the inner row's id."""
        open_rows: list[Row] = []
        parents = {}
        for row in self.rows:
            del open_rows[row.depth :]
            parents[row.id] = open_rows[-1] if open_rows else None
            open_rows.append(row)
        return parents

    @property
    def blocks(self) -> list[Block]:
        return [row for row in self.rows if isinstance(row, Block)]

    @property
    def innermost_blocks(self) -> list[Block]:
        """The blocks that contain no other block."""
        at = [n for n, row in enumerate(self.rows) if isinstance(row, Block)]
        return [
            block
            for block, start, end in zip(self.blocks, at, [*at[1:], None], strict=False)
            if end is None
            or any(row.depth <= block.depth for row in self.rows[start + 1 : end + 1])
        ]

    @property
    def buffers(self) -> list[Buffer]:
        return [row for row in self.rows if isinstance(row, Buffer)]

    def axes(self, block: Block) -> list[Axis]:
        """Return the axes that a block declares."""
        return [row for row in self.rows if isinstance(row, Axis) and row.block == block.id]

    def loops_around(self, row: Row) -> list[Loop]:
        """Return the loops that enclose a row, outermost first."""
        loops = self.loops
        return [loops[loop] for loop in row.around]

    def loops_of(self, axis: Axis) -> list[Loop]:
        """Return the loops in an axis's binding, from the largest stride to the smallest."""
        loops = self.loops
        return [loops[loop] for loop in axis.loops]


@dataclass(frozen=True)
class Param:
    """One parameter of a function: a buffer, or a number if `scalar` is set."""

    name: str
    shape: Shape
    dtype: str
    written: bool = False
    scalar: bool = False

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(size, str) for size in self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape as numbers. Raises ValueError if a size is still symbolic."""
        if self.is_symbolic:
            raise ValueError(f"The inputs do not determine the shape of {self}.")
        return tuple(map(int, self.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * np.dtype(self.dtype).itemsize

    def fits(self, shape: Sequence[int]) -> bool:
        """Return whether an array of this shape can be passed. A symbolic size fits any number."""
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(a, str) or a == b for a, b in sizes)

    def __str__(self) -> str:
        return f"{self.name}: {describe(self.dtype, self.shape)}"


def describe(dtype: object, shape: Shape) -> str:
    """Format a type as it appears in messages, such as `float32[4, n]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]" if shape else f"{dtype} scalar"


def count_inputs(params: Sequence[Param]) -> int:
    """Count the parameters up to the last one that is only read. The rest are outputs."""
    return max((n + 1 for n, param in enumerate(params) if not param.written), default=0)
