"""`mk.threads`, which shows the elements that each GPU thread reads and writes.

The simulator runs the whole launch, but records the accesses of only some blocks. The view's
scripts (`threads*.js`) draw from the JSON that is built here.
"""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from mlckit.core.display import Displayed, Table, render
from mlckit.core.inputs import with_inputs
from mlckit.core.limits import too_large_to_simulate
from mlckit.core.report import Counters, Dim3, Launch, findings_text
from mlckit.gpu.origins import Tile, read_tiles
from mlckit.gpu.program import GpuProgram
from mlckit.gpu.records import WARP, Statement, position, used_axes
from mlckit.gpu.simulator.recorder import Phase, Recorder, Request, Touches
from mlckit.gpu.simulator.threads import Actor, LaunchShape, minimum_cost
from mlckit.ir.cost import read_cost
from mlckit.ir.findings import Finding, KernelError
from mlckit.ir.program import Program, isolated
from mlckit.ir.records import Array
from mlckit.ir.signature import specialize
from mlckit.text import listed, plural

MAX_RECORDED_THREADS = 2048  # in each launch, by default
MAX_RECORDED_LAUNCHES = 8

Name = int | Sequence[int]  # a block's or a thread's number, or its coordinates


_MAX_DATA_BYTES = 700_000
_MAX_NUMBERS = 40_000
_compact_json = json.JSONEncoder(separators=(",", ":")).encode

COUNTED = "Counted by the simulator. These are not times."


@dataclass(frozen=True, repr=False, eq=False)
class Threads(Displayed):
    """The result of `mk.threads`: the launches, their findings, and the recorded accesses."""

    launches: tuple[Launch, ...]
    findings: tuple[Finding, ...]
    records: tuple[Recorder, ...]  # for the first launches
    tiles: dict[str, dict[str, list[Tile]]]  # by kernel and memory
    ran_on: str = "sim"

    @property
    def counters(self) -> Counters:
        """The memory traffic of all launches together."""
        return Counters.of(self.launches)

    def reads(self, buffer: str, block: Name = 0, **who: Any) -> Array:
        """Return the sorted flat indices of the elements of a buffer that one block reads.

        Args:
            buffer: The buffer's name.
            block: The block's coordinates, or its number with x changing fastest.
            **who: `thread=` or `warp=` narrows the result to part of the block. `kernel=` picks a
                later launch.

        Example:
            sch = mk.recipes.matmul(mk.ops.matmul(64, 64, 64), "sim")
            mk.threads(sch).reads("A", block=0, thread=1)
        """
        return self._touched(buffer, "reads", block, **who)

    def writes(self, buffer: str, block: Name = 0, **who: Any) -> Array:
        """Return the sorted flat indices of the elements of a buffer that one block writes.

        Args:
            buffer: The buffer's name.
            block: The block's coordinates, or its number with x changing fastest.
            **who: `thread=`, `warp=` or `kernel=`, as for `reads`.

        Example:
            sch = mk.recipes.matmul(mk.ops.matmul(64, 64, 64), "sim")
            mk.threads(sch).writes("C", warp=0)
        """
        return self._touched(buffer, "writes", block, **who)

    def _touched(
        self,
        buffer: str,
        verb: str,
        block: Name,
        thread: Name | None = None,
        warp: int | None = None,
        kernel: int = 0,
    ) -> Array:
        """Validate the arguments of `reads` or `writes`, and return the recorded indices."""
        _require_among("kernel", kernel, len(self.launches), "this program")
        if kernel >= len(self.records):
            raise ValueError(f"Only the first {len(self.records)} kernels are recorded.")
        record = self.records[kernel]
        names = dict.fromkeys(name for name, _ in record.touches)
        if buffer not in names:
            raise ValueError(f"This kernel touches {', '.join(names)}, but not {buffer!r}.")
        shape = record.shape
        block = _number_of("block", block, shape.grid, "the grid")
        if block not in record.blocks:
            name = position(block, shape.grid)
            advice = f"Pass blocks=[{name}] to mk.threads."
            raise ValueError(f"Block {name} of {shape.blocks} was not recorded. {advice}")
        slots = range(block * shape.slots, (block + 1) * shape.slots)
        chosen = slots
        if warp is not None:
            _require_among("warp", warp, len(slots) // WARP, "a block")
            chosen = slots[warp * WARP :][:WARP]
        if thread is not None:
            chosen = slots[_number_of("thread", thread, shape.block, "a block") :][:1]
        touches = record.touches.get((buffer, verb))
        return touches.elements(chosen) if touches else np.zeros(0, int)

    def as_text(self) -> str:
        tables = (table.text() for table in map(_totals_table, self.launches, self.records))
        return "\n".join([*findings_text(self.findings), *tables, _footnote(self)])

    def as_html(self) -> str:
        budget = _MAX_DATA_BYTES // max(1, len(self.records))
        launches = [
            (
                _totals_table(launch, record),
                _picture_json(budget, record, self.tiles.get(launch.kernel, {})),
            )
            for launch, record in zip(self.launches, self.records, strict=False)
        ]
        return render(
            "threads.html", launches=launches, findings=self.findings, note=_footnote(self)
        )


def threads(
    program: Program,
    *,
    func: str | None = None,
    inputs: Sequence[Any] | None = None,
    blocks: Sequence[Name] | None = None,
) -> Threads:
    """Simulate a GPU program, and show which elements each thread reads and writes.

    Args:
        program: A TIRx kernel, or a program whose loops are bound to GPU threads.
        func: The function to run, if the module has several.
        inputs: The input arrays. By default they are random.
        blocks: The numbers or coordinates of the blocks to record. By default these are the first
            few and the last.

    Example:
        sch = mk.recipes.matmul(mk.ops.matmul(64, 64, 64), "sim")
        mk.threads(sch, blocks=[0])
    """
    wanted = _block_names(blocks)
    module = isolated(program, func)
    if refusal := too_large_to_simulate(read_cost(module)):
        raise KernelError([refusal])
    module, given = with_inputs(module, inputs)
    gpu = GpuProgram(specialize(module, given))
    records = list[Recorder]()

    def watch(number: int, shape: LaunchShape) -> Recorder | None:
        if number >= MAX_RECORDED_LAUNCHES:
            return None
        usual = {0, 1, 2, *range(MAX_RECORDED_THREADS // max(1, shape.slots)), shape.blocks - 1}
        chosen = _numbers_in(shape.grid, wanted)
        records.append(Recorder(shape, chosen or sorted(b for b in usual if 0 <= b < shape.blocks)))
        return records[-1]

    index_findings = gpu.index_findings(given)
    result = gpu.simulate(given, 0, watch)
    if not result.arrays:
        raise KernelError(result.findings)
    if len(records) <= len(result.launches):  # otherwise a bug stopped the later kernels
        grids = [record.shape.grid for record in records] or [(0,)]
        for block in wanted:
            if not any(_numbers_in(grid, [block]) for grid in grids):
                container = "the largest grid" if grids[1:] else "the grid"
                _number_of("block", block, max(grids, key=math.prod), container)  # raises the error
    finished = tuple(records[: len(result.launches)])
    return Threads(
        result.launches, index_findings or result.findings, finished, read_tiles(gpu.module)
    )


def _is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _require_number(noun: str, number: object) -> None:
    """Raise TypeError unless a block, thread, warp or kernel is given as an integer."""
    if not _is_whole(number):
        order = " They count from 0, with x changing fastest." if noun != "kernel" else ""
        raise TypeError(f"A {noun} is named by one whole number, not by {number!r}.{order}")


def _require_among(noun: str, number: int, count: int, container: str) -> None:
    """Raise unless `number` is an integer in `range(count)`."""
    _require_number(noun, number)
    if not 0 <= number < count:
        has = {0: "none", 1: f"only {noun} 0"}.get(count, f"{count} {noun}s, 0 to {count - 1}")
        raise ValueError(f"There is no {noun} {number}: {container} has {has}.")


def _number_of(noun: str, name: Any, extents: Dim3, container: str) -> int:
    """Validate a block's or a thread's number or coordinates, and return its number."""
    used = used_axes(extents)
    if len(used) == 1 or not isinstance(name, tuple | list):
        _require_among(noun, name, math.prod(used), container)
        return int(name)
    if len(name) != len(used) or not all(map(_is_whole, name)):
        raise TypeError(f"A {noun} of this launch has {len(used)} whole coordinates, not {name!r}.")
    try:
        return int(np.ravel_multi_index(name, used, order="F"))
    except (TypeError, ValueError):  # NumPy raises the first for an integer beyond 64 bits
        span = f"{position(0, used)} to {position(math.prod(used) - 1, used)}"
        wanted = ", ".join(map(str, name))
        raise ValueError(f"There is no {noun} ({wanted}): {container} has {span}.") from None


def _numbers_in(grid: Dim3, blocks: list[Name]) -> list[int]:
    """Return the numbers of the requested blocks that exist in this grid."""
    numbers = set()
    for block in blocks:
        with suppress(TypeError, ValueError):
            numbers.add(_number_of("block", block, grid, "the grid"))
    return sorted(numbers)


def _block_names(blocks: Iterable[Name] | None) -> list[Name]:
    """Validate the `blocks` argument, and return it as a list."""
    if blocks is None:
        return []
    if isinstance(blocks, str) or not np.iterable(blocks):
        raise TypeError(f"blocks must be a list of block numbers, such as [0, 5], not {blocks!r}.")
    names = list(blocks)
    for name in names:
        if not isinstance(name, tuple | list):
            _require_number("block", name)
    return names


def _format_extents(extents: Dim3, noun: str) -> str:
    """Format a grid's or a block's extents, as `4 blocks` or `16 × 16 threads`."""
    used = used_axes(extents)
    return plural(used[0], noun) if len(used) == 1 else f"{' × '.join(map(str, used))} {noun}s"


def _totals_table(launch: Launch, record: Recorder) -> Table:
    """Return the table of one launch's memory traffic."""
    rows = []
    for row in launch.traffic:
        worst = record.touches[row.buffer, row.verb].worst
        assert worst
        if row.space == "global":
            costs = f"{row.sectors / row.requests:.3g}", "", plural(worst.cost, "sector")
        else:
            costs = "", f"{row.conflicts:,}", plural(worst.cost, "conflict")
        rows.append(
            (
                f"{row.verb} {row.buffer}",
                row.space,
                f"{row.elements:,}",
                f"{row.requests:,}",
                *costs,
            )
        )
    blocks = _format_extents(launch.grid, "block")
    title = f"{launch.kernel}: {blocks} of {_format_extents(launch.block, 'thread')}"
    headings = (
        "",
        "memory",
        "elements",
        "warp requests",
        "sectors a request",
        "bank conflicts",
        "costliest request",
    )
    note = f"All threads together. A block has {launch.shared_bytes:,} bytes of shared memory."
    return Table(title, headings, rows, note)


def _footnote(threads: Threads) -> str:
    if len(threads.launches) > len(threads.records):
        return f"{COUNTED} Only the first {len(threads.records)} launches are shown."
    return COUNTED


def _picture_json(budget: int, record: Recorder, tiles: dict[str, list[Tile]]) -> str:
    """Return the view's JSON for as many of the recorded blocks as fit in `budget` bytes."""
    blocks = record.blocks
    between = {"between": _phases_data(record)}
    while True:
        picture = _picture(record, blocks, tiles)
        if len(_compact_json(picture)) <= budget or not blocks:
            return _compact_json(picture | between)
        blocks = blocks[: len(blocks) // 2]


def _picture(record: Recorder, blocks: list[int], tiles: dict[str, list[Tile]]) -> dict[str, Any]:
    """Return the data that threads.js draws for some blocks.

    Threads repeat a few access patterns, so each pattern is sent once and referred to by number.
    """
    launch = record.shape
    patterns = dict[tuple[int, ...], int]()
    statements: dict[str, int] = {}

    def pattern_id(values: list[int]) -> int:
        return patterns.setdefault(tuple(values), len(patterns))

    def of_thread(elements: Array) -> list[int]:
        if not elements.size:
            return []
        starts = np.flatnonzero(np.diff(elements, prepend=-2) > 1)
        lengths = np.diff(starts, append=len(elements))
        runs = np.column_stack([elements[starts] - elements[0], lengths])
        return [int(elements[0]), pattern_id(runs.ravel().tolist())]

    def of_request(request: Request, space: str) -> dict[str, int]:
        first = min(address for address in request.addresses if address >= 0)
        return {
            "warp": request.warp,
            "first": first,
            "lanes": pattern_id([at - first if at >= 0 else -1 for at in request.addresses]),
            "width": request.width,
            "statement": statements.setdefault(request.statement, len(statements)),
            "cost": request.cost,
            "least": int(minimum_cost(space, np.array([request.addresses]), request.width)[0]),
        }

    numbers = [block * launch.slots + n for block in blocks for n in range(launch.slots)]
    warps = [number // WARP for number in numbers[::WARP]]
    buffers: dict[str, dict[str, Any]] = {}
    for (name, verb), touches in record.touches.items():
        requests = filter(None, [*map(touches.costliest.get, warps), touches.worst])
        about = {
            "name": name,
            "space": touches.space,
            "itemsize": touches.itemsize,
            "size": touches.size,
            "tiles": [asdict(_drawable(name, touches, tiles.get(name, [])))],
        }
        buffers.setdefault(name, about)[verb] = {
            "threads": [of_thread(touches.elements(range(n, n + 1))) for n in numbers],
            "requests": [of_request(request, touches.space) for request in requests],
        }
    return {
        "grid": used_axes(launch.grid),
        "block": used_axes(launch.block),
        "slots": launch.slots,
        "blocks": blocks,
        "dropped": record.blocks[len(blocks) :],
        "buffers": list(buffers.values()),
        "figures": list(patterns),
        "statements": list(statements),
    }


def _drawable(name: str, touches: Touches, tiles: list[Tile]) -> Tile:
    """Return the tile to draw for a memory. It is flat unless one shape fits all its buffers."""
    names = listed(tile.name for tile in tiles) or name
    if len({(tile.shape, tile.strides) for tile in tiles}) == 1:
        tile = tiles[0]
        if all(a >= b for a, b in pairwise(tile.strides)) and tile.stop <= touches.size:
            return replace(tile, name=names)
    return Tile(names, (touches.size,), (1,))


def _phases_data(record: Recorder) -> dict[str, Any] | None:
    """Return the data for threads_phases.js: one block's work between barriers, and any race.

    Returns None for a kernel that has neither a barrier nor a race.
    """
    race = record.race
    if record.count == 1 and not race:
        return None
    phases = []
    numbers = 0
    for phase in map(_phase_data, record.phases):
        numbers += sum(len(side["steps"]) for side in phase["sides"])
        if numbers > _MAX_NUMBERS:
            break
        phases.append(phase)
    data = {"block": record.block, "count": record.count, "phases": phases, "race": None}
    if race:
        data["race"] = {
            "buffer": race.buffer,
            "element": race.index,
            "phase": race.actors[1].phase,
            "accesses": list(map(_access_data, race.actors)),
        }
    return data


def _line_data(statement: Statement) -> dict[str, Any]:
    return {"line": statement.line, "text": statement.text}


def _phase_data(phase: Phase) -> dict[str, Any]:
    sides = [
        {
            "buffer": buffer,
            "verb": verb,
            "steps": _run_length_encoded(np.unique(np.concatenate(pieces))),
        }
        for (buffer, verb), pieces in phase.touched.items()
    ]
    barrier = _line_data(phase.barrier) if phase.barrier else None
    return {"lines": list(map(_line_data, phase.statements)), "sides": sides, "barrier": barrier}


def _run_length_encoded(keys: Array) -> list[int]:
    """Encode sorted numbers as (difference from the previous number, repeat count) pairs."""
    steps = np.diff(keys, prepend=0)
    starts = np.flatnonzero(np.diff(steps, prepend=-1))
    return list(map(int, np.column_stack([steps[starts], np.diff(starts, append=len(steps))]).flat))


def _access_data(actor: Actor) -> dict[str, Any]:
    return {
        "block": actor.block,
        "thread": actor.thread,
        "verb": actor.verb,
        **_line_data(actor.at),
    }
