"""A function as frozen rows, one for each line of its loop nest. Nothing here knows TVM."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from mlckit.display import Displayed

LoopKind = Literal["serial", "parallel", "vectorized", "unrolled", "thread"]
AxisKind = Literal["spatial", "reduce", "scan", "opaque"]


@dataclass(frozen=True, kw_only=True)
class Row:
    id: str  # the same for as long as this loop, block or buffer lives in a schedule
    depth: int
    around: tuple[str, ...]  # the ids of the enclosing loops, outermost first


@dataclass(frozen=True, kw_only=True)
class Buffer(Row):
    name: str
    shape: tuple[int | str, ...]
    dtype: str
    scope: str
    role: Literal["input", "output", "scratch"]


@dataclass(frozen=True, kw_only=True)
class Loop(Row):
    name: str
    extent: int | str
    bounds: str  # the arguments of `range`
    kind: LoopKind
    thread: str | None
    annotations: tuple[str, ...]
    indexes: frozenset[tuple[str, int]] = field(compare=False)  # (buffer, dimension) pairs
    families: tuple[int, ...] = field(default=(), compare=False)  # the loops it descends from


@dataclass(frozen=True, kw_only=True)
class Block(Row):
    name: str
    annotations: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    has_init: bool
    is_copy: bool = field(default=False, compare=False)  # it stores one element, just as it is read


@dataclass(frozen=True, kw_only=True)
class Axis(Row):
    block: str
    name: str
    kind: AxisKind
    extent: int | str
    binding: str
    loops: tuple[str, ...]  # the loops in the binding, from the largest stride to the smallest


@dataclass(frozen=True, kw_only=True)
class Statement(Row):
    text: str
    node: int = field(default=0, compare=False)  # the identity of TVM's statement


@dataclass(frozen=True)
class Nest:
    """The loop nest of one function."""

    name: str
    rows: tuple[Row, ...]
    is_tirx: bool = False  # whether it is a kernel written thread by thread

    @property
    def loops(self) -> dict[str, Loop]:
        return {row.id: row for row in self.rows if isinstance(row, Loop)}

    @cached_property
    def parents(self) -> dict[str, Row | None]:
        """By each row's id, the row that it is indented under."""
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
        """The blocks that hold no other block."""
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
        return [row for row in self.rows if isinstance(row, Axis) and row.block == block.id]

    def loops_around(self, row: Row) -> list[Loop]:
        """The loops that enclose a row, outermost first."""
        loops = self.loops
        return [loops[loop] for loop in row.around]

    def loops_of(self, axis: Axis) -> list[Loop]:
        """The loops that drive an axis, from its coarsest part to its finest."""
        loops = self.loops
        return [loops[loop] for loop in axis.loops]


@dataclass(frozen=True, repr=False)
class Listing(Displayed):
    """What `mk.show` gives: a nest for each function, and the TVMScript."""

    nests: tuple[Nest, ...]
    script: str
