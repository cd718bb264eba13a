"""Explains why a simulated launch is slow, with the line and the fix for each reason.

Memory costs are compared in one unit, a pass over shared memory's banks. A fix is given only if
the counts and the sampled addresses show that it would help. Otherwise the waste is given alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from mlckit.core.report import Launch
from mlckit.gpu.origins import Tile, read_tiles
from mlckit.gpu.program import GpuProgram
from mlckit.gpu.records import WARP
from mlckit.gpu.simulator.threads import BANK_BYTES, BANKS, SECTOR_BYTES
from mlckit.measure.machine import CARD, warps_in_a_block
from mlckit.measure.tally import (
    Access,
    Buffer,
    Tally,
)
from mlckit.text import listed, plural

_MIN_SHARE = 0.1  # of a kernel's work in memory
_SPARE_WARPS = 0.2  # of those that run
_IDLE_LANES = 0.25
_MANY_OUTPUTS = 8  # stores of each thread

_IN_A_THREAD = "Load it once, and keep it in a local variable."
_ONE_STORE = "Keep the value in a local variable, and store it only once it is finished."
_IN_A_BLOCK = "Let each block load a tile into shared memory once, and read it from there."
_LARGER_TILES = "Use larger tiles, and give each thread several outputs, in local memory."
_SEVERAL_TILES = "Give each warp several tiles of sums, so that a load serves several products."
_IN_A_FRAGMENT = "Keep the fragment, and use it for every product that needs it."

_REPEATED = 1.5  # loads of each element, which rounds to twice
_TILE_BYTES = 48 * 1024  # of static shared memory, for a block


@dataclass(frozen=True)
class Slowdown:
    """One reason why a kernel is slow. `line` quotes the statement, if one is to blame."""

    kind: str  # "wasted sectors", "repeated loads", "bank conflicts", "divergence" or "occupancy"
    cause: str
    line: str
    fix: str  # empty if none is known to help
    share: float = 0  # of the kernel's work in memory, that this wastes

    def __str__(self) -> str:
        return " ".join(filter(None, [self.cause, self.fix, self.line and f"See {self.line}"]))


def slowdowns(launch: Launch, tally: Tally, gpu: GpuProgram) -> list[Slowdown]:
    """Return a launch's slowdowns: memory waste, largest first, then divergence and occupancy."""
    whole = max(1, memory_work(tally))
    wastes = chain(
        _wasted_sectors(tally),
        _repeated_loads(tally),
        _bank_conflicts(launch, tally, gpu),
        _repeated_shared_loads(tally),
    )
    # `gpu.origins` lowers the program again, so it is read only if there is a line to quote.
    found = [
        Slowdown(kind, cause, gpu.origins.quote(access.statement), fix, float(passes / whole))
        for kind, access, passes, cause, fix in wastes
        if passes / whole >= _MIN_SHARE
    ]
    found.sort(key=lambda slowdown: -slowdown.share)
    return [
        *found,
        *_partial_warps(launch, tally),
        *_branches(tally, gpu),
        *_occupancy(launch, tally),
    ]


def idle_share(tally: Tally) -> float:
    """Return the fraction of the lanes in running warps that were inactive."""
    lanes = tally.lanes.values()
    return sum(each.idle for each in lanes) / max(1, WARP * sum(each.warps for each in lanes))


def percent(share: float) -> str:
    """Format a fraction as a percentage, with a decimal place if it is under 10%."""
    return f"{share:.1%}" if share < 0.095 else f"{share:.0%}"


class Waste(NamedTuple):
    """A cost in memory that could be avoided, with its cause and any known fix."""

    kind: str
    access: Access
    passes: float  # the passes over the banks that a fix could save
    cause: str
    fix: str = ""


def memory_work(tally: Tally) -> int:
    """Return a launch's total memory cost, in passes over shared memory's banks."""
    sectors = sum(access.sectors for access in tally.accesses("global"))
    passes = sum(access.needed + access.conflicts for access in tally.accesses("shared"))
    return sectors * CARD.passes_for_a_sector + passes


def wasted_share(tally: Tally) -> float:
    """Return the fraction of a launch's sectors that coalesced requests would not need."""
    accesses = tally.accesses("global")
    sectors = sum(access.sectors for access in accesses)
    return 1 - sum(access.needed for access in accesses) / sectors if sectors else 0


def _partial_warps(launch: Launch, tally: Tally) -> Iterator[Slowdown]:
    """Yield a slowdown if the block size leaves many warps partly empty."""
    blocks = tally.shape.blocks
    threads = tally.shape.threads
    warps = blocks * warps_in_a_block(launch)
    needed = math.ceil(blocks * threads / WARP)
    if not needed or warps - needed < _SPARE_WARPS * warps:
        return
    cause = f"A block has {plural(threads, 'thread')}, so the launch takes {warps:,} warps "
    cause += f"where {needed:,} would hold them all."
    fix = "Regroup the threads, so that each block has a multiple of 32."
    if launch.shared_bytes or tally.depends_on_lanes:  # a block's threads belong together
        fix = ""
    yield Slowdown("divergence", cause, "", fix)


def _branches(tally: Tally, gpu: GpuProgram) -> Iterator[Slowdown]:
    """Yield a slowdown if branches scatter the active threads over more warps than they need."""
    interleaved = [each for each in tally.lanes.values() if each.interleaved]
    warps = sum(each.warps for each in tally.lanes.values())
    spare = sum(each.spare for each in interleaved)
    if spare < _SPARE_WARPS * warps or idle_share(tally) < _IDLE_LANES:
        return
    worst = max(interleaved, key=lambda each: each.spare)
    cause = f"{idle_share(tally):.0%} of the lanes in running warps are idle, "
    cause += "and the active threads are scattered."
    fix = "Let neighbouring threads take the same branch."
    if worst.by_data:
        cause += " The data decides which they are."
    if worst.by_data or tally.depends_on_lanes:
        fix = ""
    yield Slowdown("divergence", cause, gpu.origins.quote(worst.statement), fix)


def _occupancy(launch: Launch, tally: Tally) -> Iterator[Slowdown]:
    """Yield a slowdown if the launch fills at most half of the card, and a known change helps."""
    share = CARD.occupancy(launch)
    blocks = tally.shape.blocks
    if not 0 < share <= 0.5:
        return

    def helps(changed: Launch) -> bool:
        return CARD.occupancy(changed) >= 1.25 * share

    cause = f"It can fill only {percent(share)} of the card's warps, since "
    merged = math.ceil(2 * WARP / tally.shape.threads)  # blocks, to make one of 64 threads
    larger = replace(
        launch,
        grid=(blocks // merged,),
        block=(2 * WARP,),
        shared_bytes=launch.shared_bytes * merged,
    )
    stores = _separable_stores(tally)
    if helps(replace(launch, shared_bytes=launch.shared_bytes // 2)):
        cause += f"each block takes {launch.shared_bytes:,} bytes of shared memory."
        yield Slowdown("occupancy", cause, "", "Give each block less shared memory.")
    elif CARD.resident_blocks(launch) == CARD.blocks and helps(larger):
        cause += f"a multiprocessor takes at most {CARD.blocks} blocks."
        yield Slowdown("occupancy", cause, "", "Give each block at least 64 threads.")
    elif blocks < CARD.multiprocessors and stores >= _MANY_OUTPUTS:
        cause += f"the grid has {plural(blocks, 'block')} for {CARD.multiprocessors} "
        cause += f"multiprocessors. Each thread makes about {stores:,.0f} independent stores."
        yield Slowdown("occupancy", cause, "", "Share those out over more blocks.")


def _separable_stores(tally: Tally) -> float:
    """Return the stores of one thread if they are independent of each other, or else 0."""
    written = [buffer for buffer in tally.buffers.values() if buffer.of("writes")]
    if tally.has_state or tally.depends_on_lanes or any(buffer.of("reads") for buffer in written):
        return 0
    # The elements of one buffer, since a thread that fills several has only one place in each.
    most = max((int(buffer.touched["writes"].sum()) for buffer in written), default=0)
    return most / (tally.shape.blocks * tally.shape.threads)


def _is_strided(access: Access) -> bool:
    """Return whether neighbouring threads are far enough apart to waste sectors."""
    return access.spacing == "apart" and access.sectors > access.needed


def _is_staged(tally: Tally, access: Access) -> bool:
    """Return whether a global access only copies values to or from shared memory."""
    in_shared = (other.statement for other in tally.accesses("shared"))
    return not access.instructions["arithmetic"] and any(s is access.statement for s in in_shared)


def _wasted_sectors(tally: Tally) -> Iterator[Waste]:
    """Yield the waste from uncoalesced global accesses, blamed on the worst of them."""
    strided = list(filter(_is_strided, tally.accesses("global")))
    if not strided:
        return
    worst = max(strided, key=lambda access: access.sectors - access.needed)
    cause = f"Neighbouring threads are apart in {worst.buffer.name}, so a request takes "
    cause += f"{worst.sectors / worst.requests:.3g} sectors "
    cause += f"where {worst.needed / worst.requests:.3g} would hold its data."
    least = worst.needed / worst.buffer.density(worst.verb)
    fix = ""
    if worst.indirect:
        cause += " The data decides the addresses."
    elif least > 0.75 * worst.sectors:
        cause += f" No thread {worst.verb} the elements between them."
    else:
        fix = _how_to_coalesce(tally, worst)
    saved = sum(access.sectors - access.needed for access in strided)
    yield Waste("wasted sectors", worst, saved * CARD.passes_for_a_sector, cause, fix)


def _how_to_coalesce(tally: Tally, worst: Access) -> str:
    """Return the fix for an uncoalesced access: vectors, a shared tile or a new layout."""
    lanes = worst.stride()
    if worst.buffer.fills_vectors(worst.verb, lanes):
        return f"Coalesce it: move each thread's {lanes} neighbouring elements as one vector."
    # A copy to or from shared memory can take its elements in any order. Others are tied together.
    for access in tally.accesses("global"):
        is_coalesced = access.spacing == "adjacent"
        is_tied = not _is_staged(tally, access) and not _is_staged(tally, worst)
        if is_coalesced and is_tied and 4 * access.needed >= worst.needed:
            fix = f"The threads already run along {access.buffer.name}. "
            return fix + "Pass a tile through shared memory, so that both accesses are coalesced."
    return "Coalesce it: let threadIdx.x run along the last axis, one element at a time."


def _repeated_loads(tally: Tally) -> Iterator[Waste]:
    """Yield the waste from loading global elements repeatedly, grouped by fix."""
    by_fix = defaultdict[str, list[tuple[float, float, Buffer]]](list)
    for buffer in tally.buffers_in("global"):
        if not buffer.of("reads"):
            continue
        times = buffer.elements("reads") / buffer.touched["reads"].sum()
        if times >= _REPEATED:
            fix, saved = _how_to_load_less(tally, buffer, times)
            if saved > 0:
                by_fix[fix].append((saved, times, buffer))
    for fix, found in by_fix.items():
        _, times, worst = max(found, key=lambda each: each[0])
        others = [buffer.name for *_, buffer in found if buffer is not worst]
        cause = f"On average, an element of {worst.name} is loaded from global memory "
        cause += f"about {times:,.0f} times"
        cause += f", and those of {listed(others)} repeatedly too." if others else "."
        access = max(worst.of("reads"), key=lambda access: access.sectors)
        yield Waste("repeated loads", access, sum(saved for saved, *_ in found), cause, fix)


def _how_to_load_less(tally: Tally, buffer: Buffer, times: float) -> tuple[str, float]:
    """Return the fix for repeated loads, and the passes that it could save.

    The fix is at the innermost level that repeats them: a thread, a block, or the grid.
    """
    reads = buffer.of("reads")
    writes = buffer.of("writes")
    reuse = buffer.reuse(tally.shape.slots)
    if not reuse or reuse.exchanged or any(access.indirect for access in reads):
        return "", 0

    def passes(accesses: list[Access]) -> int:
        """Return the accesses' cost, without the waste that coalescing would remove."""
        sectors = sum(a.needed if _is_strided(a) else a.sectors for a in accesses)
        return sectors * CARD.passes_for_a_sector

    to_fragments = any(access.instructions["tvm_load_matrix_sync"] for access in reads)
    if reuse.in_thread >= _REPEATED:
        fix = _ONE_STORE if writes else _IN_A_THREAD
        saved = passes(reads + writes) * (1 - 1 / reuse.in_thread)
        return _IN_A_FRAGMENT if to_fragments else fix, saved
    if writes or reuse.block_bytes <= SECTOR_BYTES:  # a broadcast of a few values is no tile
        return "", 0
    # What one thread comes back to much later must all fit. What threads share can come in pieces.
    fits = reuse.readers >= _REPEATED or reuse.block_bytes <= _TILE_BYTES
    if reuse.in_block >= _REPEATED and fits:
        # The tile is loaded and stored once, and each of today's requests then reads it.
        fill = reuse.sectors * (CARD.passes_for_a_sector + SECTOR_BYTES / (BANKS * BANK_BYTES))
        return _IN_A_BLOCK, passes(reads) - fill - sum(access.requests for access in reads)
    # Only other blocks repeat the loads. That is a matter of tile sizes, if the kernel has tiles.
    if to_fragments or all(_is_staged(tally, access) for access in reads):
        fix = _SEVERAL_TILES if tally.tensor_flops else _LARGER_TILES
        return fix, passes(reads) * (1 - 1 / times)
    return "", 0


def _bank_conflicts(launch: Launch, tally: Tally, gpu: GpuProgram) -> Iterator[Waste]:
    """Yield the waste from bank conflicts, blamed on the worst shared buffer."""

    def conflicts(buffer: Buffer) -> int:
        return sum(access.conflicts for access in buffer.accesses)

    shared = tally.buffers_in("shared")
    total = sum(map(conflicts, shared))
    if not total:
        return
    buffer = max(shared, key=conflicts)
    worst = max(buffer.accesses, key=lambda access: access.conflicts)
    cause = f"Threads meet on a bank of {buffer.name}, so a request takes "
    cause += f"{(worst.needed + worst.conflicts) / worst.requests:.3g} passes "
    cause += f"where {worst.needed / worst.requests:.3g} would do."
    if worst.indirect:
        cause += " The data decides the addresses."
        fix = ""
    else:
        fix = _how_to_pad(worst, read_tiles(gpu.module).get(launch.kernel, {}))
    yield Waste("bank conflicts", worst, total, cause, fix)


def _how_to_pad(worst: Access, tiles: dict[str, list[Tile]]) -> str:
    """Return advice for a padding that removes at least half of the conflicts, or ""."""
    buffer = worst.buffer
    rows = {t.strides[-2] if len(t.strides) > 1 else 0 for t in tiles.get(buffer.name, [])}
    if len(rows) != 1:
        return ""
    row = rows.pop()  # 0 if the buffer is flat
    period = row or max(BANKS * BANK_BYTES // buffer.itemsize, worst.stride())
    padding, left = buffer.best_padding(period)
    if left > 0.5:
        return ""
    if row:
        return f"Pad each row of {buffer.name} from {row} elements to {row + padding}."
    fix = f"Pad {buffer.name} with {plural(padding, 'unused element')} after every {period}."
    verbs = {a.verb for a in buffer.accesses if a.statement is worst.statement}
    if len(verbs) > 1 and worst.elements < worst.requests * WARP:  # in place, by ever fewer threads
        fix += " In a reduction, let neighbouring threads take neighbouring elements instead."
    return fix


def _repeated_shared_loads(tally: Tally) -> Iterator[Waste]:
    """Yield the waste from many threads loading the same shared elements."""
    reads: list[Access] = []
    for buffer in tally.buffers_in("shared"):
        is_reused = buffer.elements("reads") >= 8 * buffer.elements("writes")
        if not is_reused or any(access.indirect for access in buffer.of("reads")):
            continue
        reuse = buffer.reuse(tally.shape.slots)
        if reuse and reuse.readers >= 4:
            reads += buffer.of("reads")
    loads = sum(access.elements for access in reads)
    if 2 * loads >= tally.flops > 0 and not tally.tensor_flops:
        cause = f"Threads load the same elements of shared memory: {loads:,} loads, "
        cause += f"for {tally.flops:,} flops."
        fix = "Give each thread several outputs, and load a value into local memory once for all."
        worst = max(reads, key=lambda access: access.requests)
        yield Waste("repeated loads", worst, sum(a.needed for a in reads) / 2, cause, fix)
