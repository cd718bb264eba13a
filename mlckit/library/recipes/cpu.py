"""CPU schedules for every operator except the packed matmul.

Tile sizes divide their axes, so no loop needs a guard.
"""

import math
from collections.abc import Sequence

from mlckit.core.steps import Schedule
from mlckit.ir.nodes import key, variables
from mlckit.library.recipes import stages
from mlckit.library.recipes.stages import (
    Block,
    Contraction,
    Loop,
    extent,
    fixed_extent,
    fuse,
    inline_elementwise,
    largest_divisor,
    reductions_innermost,
)
from mlckit.measure.machine import Processor

# Register tiles as (rows, columns), best first. Each is a whole number of vectors.
TILES = ((4, 32), (4, 24), (6, 16), (8, 8), (8, 4))


_MIN_PARALLEL_WORK = 2**16  # the fewest iterations for which a block is run in parallel


_STREAMS = 9  # weight tiles read together, which keeps more memory requests in flight


def register_tiles(
    sch: Schedule, op: Contraction, outer: Sequence[Loop], row: Loop, column: Loop
) -> None:
    """Keep a tile of sums in registers through the whole reduction, and store it once.

    parallel for outer, row_0, column_0:
        tile = 0
        for each reduce axis:
            unrolled for row_1:
                vectorized for column_1: tile += ...
        output = tile, after the bias and ReLU
    """
    reducing = sch.get_loops(op.core)[len(outer) + 2 :]
    # If none divides the columns, take whole rows and leave the vectors to LLVM.
    dividing = [tile for tile in TILES if extent(sch, column) % tile[1] == 0]
    height, width = dividing[0] if dividing else (4, extent(sch, column))
    row_0, row_1 = sch.split(row, [None, largest_divisor(extent(sch, row), height)])
    column_0, column_1 = sch.split(column, [None, width])
    sch.reorder(*outer, row_0, column_0, *reducing, row_1, column_1)
    sch.reverse_compute_at(op.store, column_0, preserve_unit_loops=True)
    sch.parallel(fuse(sch, [*outer, row_0, column_0]))
    if dividing:
        sch.unroll(row_1)
        sch.vectorize(column_1)
        sch.vectorize(sch.get_loops(op.store)[-1])
    sch.decompose_reduction(op.core, reducing[0])


def product(sch: Schedule, axes: str) -> None:
    """Tile a sum of products whose operands cannot be packed. `axes` is "SSR" or "SSSR"."""
    op = stages.contraction(sch, axes, "global")
    *batch, i, j, _ = sch.get_loops(op.core)
    register_tiles(sch, op, batch, i, j)


def conv2d(sch: Schedule, cpu: Processor) -> None:
    """Tile a convolution by output channels and pixels of a row, with vectors on the last axis."""
    op = stages.contraction(sch, "SSSSRRR", "global")
    for padding in op.before:  # a stage of its own, which keeps its test out of the inner loop
        sch.parallel(fuse(sch, sch.get_loops(padding)[:2]))
    if stages.channels_last(sch, op.core):
        n, y, x, o, *_ = sch.get_loops(op.core)
        return register_tiles(sch, op, [n, y], x, o)
    n, o, y, x, *_ = sch.get_loops(op.core)
    if extent(sch, x) % cpu.lanes and extent(sch, o) % cpu.lanes == 0:
        return _vectors_of_channels(sch, op, cpu)
    register_tiles(sch, op, [n, y], o, x)


def _vectors_of_channels(sch: Schedule, op: Contraction, cpu: Processor) -> None:
    """Tile an NCHW convolution whose rows are not whole vectors, with vectors across channels.

    The weights and the sums get a channels-last copy, so that a vector of them is contiguous.
    """
    n, o, y, x, *reducing = sch.get_loops(op.core)
    tiles = (
        (largest_divisor(extent(sch, x), min(8, (cpu.registers - vectors - 1) // vectors)), vectors)
        for vectors in range(1, 5)
        if extent(sch, o) % (vectors * cpu.lanes) == 0
    )
    pixels, vectors = max(tiles, key=math.prod)
    width = vectors * cpu.lanes
    pack = sch.cache_read(op.core, len(sch.get(op.core).reads) - 1, "global")
    sch.transform_layout(pack, ("write", 0), lambda o, c, i, j: (o // width, c, i, j, o % width))
    sch.transform_layout(op.core, ("write", 0), lambda n, o, y, x: (n, y, x, o))
    panel, channel = sch.split(o, [None, width])
    strip, pixel = sch.split(x, [None, pixels])
    sch.reorder(panel, n, y, strip, *reducing, pixel, channel)
    sch.compute_at(pack, panel, preserve_unit_loops=True)
    sch.reverse_compute_at(op.store, strip, preserve_unit_loops=True)
    sch.parallel(panel)
    stages.unroll_into_vectors(sch, [pixel], channel, cpu.lanes)
    sch.decompose_reduction(op.core, reducing[0])


def windows(sch: Schedule, cpu: Processor) -> None:
    """Schedule pooling or a depthwise convolution, with vectors across the last axis.

    parallel for each pixel, and each few vectors of channels:
        sums = 0, in registers
        for each place in the window: sums += ...
        store the sums, after the epilogue
    """
    forms = [stages.axis_kinds(sch, block) for block in stages.stages(sch)]
    op = stages.contraction(sch, "SSSSRR" if "SSSSRR" in forms else "SSRR", "global")
    *pixel, channel, dy, dx = sch.get_loops(op.core)
    if extent(sch, channel) % cpu.lanes or _sums_along_rows(sch, op.core):
        raise stages.Mismatch("its last axis is not whole vectors of channels.")
    for block in op.before:
        sch.compute_inline(block)
    vectors = largest_divisor(extent(sch, channel) // cpu.lanes, 8)
    part, channel = sch.split(channel, [None, vectors * cpu.lanes])
    sch.reorder(dy, dx, channel)
    sch.reverse_compute_at(op.store, part, preserve_unit_loops=True)
    has_rows = len(pixel) > 1 and extent(sch, pixel[1]) > 1
    sch.parallel(fuse(sch, pixel[:2] if has_rows else [*pixel, part]))
    for loop in (channel, sch.get_loops(op.store)[-1]):
        stages.unroll_into_vectors(sch, [], loop, cpu.lanes)
    sch.decompose_reduction(op.core, dy)


def rows(sch: Schedule, cpu: Processor) -> None:
    """Schedule a softmax or a layer norm so that each row passes through all its stages in L1."""
    *producers, store = inline_elementwise(sch)
    *outer, _ = sch.get_loops(store)
    reductions = [block for block in producers if "R" in stages.axis_kinds(sch, block)]
    forms = {stages.axis_kinds(sch, block) for block in reductions}
    if not outer or forms != {"S" * len(outer) + "R"}:
        raise stages.Mismatch("it does not reduce each row of its result.")
    if not all(_sums_along_rows(sch, block) for block in reductions):
        raise stages.Mismatch("it does not reduce along its last axis.")
    in_vectors = [store, *(block for block in producers if block not in reductions)]
    for block in reversed(producers):
        if block in reductions and (lanes := _lanes(sch, sch.get_loops(block)[-1], cpu)) > 1:
            by_lane = sch.rfactor(sch.split(sch.get_loops(block)[-1], [None, lanes])[1], -1)
            sch.compute_at(block, outer[-1], preserve_unit_loops=True)
            sch.compute_at(by_lane, outer[-1], preserve_unit_loops=True)
            *_, lane, step = sch.get_loops(by_lane)
            sch.reorder(step, lane)
            in_vectors.append(by_lane)
        else:
            sch.compute_at(block, outer[-1], preserve_unit_loops=True)
    sch.parallel(fuse(sch, outer))
    for block in in_vectors:
        last = sch.get_loops(block)[-1]
        if (lanes := _lanes(sch, last, cpu)) > 1:
            sch.vectorize(sch.split(last, [None, lanes])[1])


def softmax(sch: Schedule) -> None:
    """Schedule several lines together, to hide the latency of each line's max and sum."""
    op = stages.softmax(sch)
    others = list(sch.get_loops(op.result))
    along = others.pop(op.axis)
    if not others:
        return  # a single line has nothing to run beside it
    in_rows = op.axis == len(others)
    groups, lines = sch.split(others[-1], [None, largest_divisor(extent(sch, others[-1]), 8)])
    sch.reorder(*others[:-1], groups, *([lines, along] if in_rows else [along, lines]))
    for block in (op.total, op.exp, op.top):
        sch.compute_at(block, groups, preserve_unit_loops=True)
    sch.parallel(fuse(sch, [*others[:-1], groups]))
    for block in (op.top, op.total):
        *_, line, step = sch.get_loops(block)
        sch.reorder(step, line)
        (sch.unroll if in_rows else sch.vectorize)(line)
        sch.decompose_reduction(block, step)


def cumsum(sch: Schedule) -> None:
    """Vectorize across the lines, because each step along a line depends on the one before."""
    line = stages.scan_lines(sch)
    *outer, last = sch.get_loops(line)
    # Neighbouring columns are one load. Rows must be gathered, and many would evict each other.
    in_columns = stages.runs_down_columns(sch, line)
    groups, lines = sch.split(
        last, [None, largest_divisor(extent(sch, last), 16 if in_columns else 4)]
    )
    sch.parallel(fuse(sch, [*outer, groups]))
    sch.vectorize(lines)


def any_loops(sch: Schedule, cpu: Processor) -> None:
    """Schedule any blocks: inline the elementwise ones, and vectorize and parallelize the rest.

    Each block is handled on its own, and sizes may be symbolic.
    """
    for block in inline_elementwise(sch):
        spatial, reducing = reductions_innermost(sch, block)
        sizes = [fixed_extent(sch, loop) or _MIN_PARALLEL_WORK for loop in [*spatial, *reducing]]
        threaded = cpu.threads > 1 and math.prod(sizes) >= _MIN_PARALLEL_WORK
        if reducing and _sums_along_rows(sch, block) and _lanes(sch, reducing[-1], cpu) > 1:
            _vectorize_reduction(sch, block, cpu, threaded)
        elif spatial:
            _vectorize_outputs(sch, block, cpu, threaded)


def linear(sch: Schedule, cpu: Processor) -> None:
    """Schedule a linear layer so that each weight is read once for a strip of tokens.

    The strip's sums stay in registers:

    parallel for each few tiles:
        for each strip of tokens:
            for each group:
                for each weight of the group: unscaled += x × a vector from each tile
                sums += unscaled × scales
    """
    op = stages.linear(sch)
    token, tile, column, step = sch.get_loops(op.sums)
    tokens, tiles, columns = (extent(sch, loop) for loop in (token, tile, column))
    rows = cpu.registers // max(1, columns // cpu.lanes)  # of a tile, that the registers hold
    height = largest_divisor(tokens, min(rows * 3 // 4, cpu.registers // 4))
    # Each tile also needs registers for its weights, as they are unpacked.
    widest = max(1, min(_STREAMS, rows // 2, rows * 3 // 4 // height))
    widths = (width for width in range(1, widest + 1) if tiles % width == 0)
    # Minimise the busiest thread's time. A tile costs more when fewer are read together with it.
    width = min(widths, key=lambda w: w * math.ceil(tiles / w / cpu.threads) * (1 + 1 / w))

    strip, token = sch.split(token, [None, height])
    task, tile = sch.split(tile, [None, width])
    sch.reorder(task, strip, step, token, tile, column)
    sch.reverse_compute_at(op.store, strip, preserve_unit_loops=True)
    for block in op.unscaled:
        sch.compute_at(block, step, preserve_unit_loops=True)
    sch.parallel(task)
    stages.unroll_into_vectors(sch, [token, tile], column, cpu.lanes)
    for block in op.unscaled:
        token, tile, group, column, weight, *half = sch.get_loops(block)[3:]
        sch.reorder(weight, *half, token, tile, group, column)
        stages.unroll_into_vectors(sch, [*half, token, tile, group], column, cpu.lanes)
        sch.decompose_reduction(block, weight)
    token, outputs = sch.get_loops(op.store)[-2:]
    tile, column = sch.split(outputs, [None, columns])
    stages.unroll_into_vectors(sch, [token, tile], column, cpu.lanes)
    sch.decompose_reduction(op.sums, step)
    for block in op.before:
        if "R" in stages.axis_kinds(sch, block):
            sch.decompose_reduction(block, sch.get_loops(block)[-1])
        else:
            sch.unroll(sch.get_loops(block)[-1])


def attention(sch: Schedule, cpu: Processor) -> None:
    """Schedule attention as one task for each head of each token, so its scores stay in L1."""
    form = ["SSSR", "SSS", "SSR", "SSS", "SSS", "SSSR", "SSR", "SSS"]
    dots, scores, top, below, weights, mixed, total, store = stages.require_blocks(sch, form)
    sch.compute_inline(below)
    token, head, element = sch.get_loops(store)
    dim = extent(sch, element)
    lanes = largest_divisor(dim, cpu.lanes)
    by_lane = sch.rfactor(sch.split(sch.get_loops(dots)[-1], [None, lanes])[1], -1)
    sch.reorder(head, token)
    for block in (total, mixed, weights, top, scores, dots):
        sch.compute_at(block, token, preserve_unit_loops=True)
    lane, *rest, position = sch.get_loops(dots)[-4:]
    sch.reorder(*rest, position, lane)
    sch.compute_at(by_lane, position, preserve_unit_loops=True)
    sch.parallel(fuse(sch, [head, token]))

    *_, lane, step = sch.get_loops(by_lane)
    sch.reorder(step, lane)
    stages.unroll_into_vectors(sch, [], lane, lanes)
    sch.decompose_reduction(by_lane, step)
    element, step = sch.get_loops(mixed)[-2:]
    sch.reorder(step, element)
    stages.unroll_into_vectors(sch, [], element, lanes)
    sch.decompose_reduction(mixed, step)
    for block in (dots, top, total):
        sch.decompose_reduction(block, sch.get_loops(block)[-1])


def _lanes(sch: Schedule, loop: Loop, cpu: Processor) -> int:
    """Return the widest vector that divides a loop's extent, or 1 for a symbolic extent."""
    return math.gcd(fixed_extent(sch, loop) or 1, cpu.lanes)


def _sums_along_rows(sch: Schedule, block: Block) -> bool:
    """Return whether the innermost reduce axis indexes only the last axis of each input."""
    node = sch.get(block)
    step = key(node.iter_vars[stages.axis_kinds(sch, block).rindex("R")].var)
    return not any(step in variables([r.min for r in read.region[:-1]]) for read in node.reads)


def _vectorize_reduction(sch: Schedule, block: Block, cpu: Processor, threaded: bool) -> None:
    """Vectorize a reduction: each lane keeps a partial sum, and the block adds those up."""
    last = sch.get_loops(block)[-1]
    lanes = _lanes(sch, last, cpu)
    steps = stages.extent(sch, last) // lanes
    # With one vector of sums, a long sum would wait on its last step.
    vectors = largest_divisor(steps, 4 if steps > 256 else 1)
    by_lane = sch.rfactor(sch.split(last, [None, vectors * lanes])[1], -1)
    spatial = sch.get_loops(block)[:-1]
    if spatial:
        sch.reverse_compute_at(block, sch.get_loops(by_lane)[len(spatial) - 1], True)
    loops = list(sch.get_loops(by_lane))
    if spatial and threaded:
        sch.parallel(fuse(sch, loops[: len(spatial)]))
    stages.unroll_into_vectors(sch, [], loops[-1], lanes)
    sch.decompose_reduction(by_lane, loops[len(spatial)])


def _vectorize_outputs(sch: Schedule, block: Block, cpu: Processor, threaded: bool) -> None:
    """Vectorize across neighbouring outputs, which a reduction keeps in registers."""
    loops = list(sch.get_loops(block))
    count = stages.axis_kinds(sch, block).count("S")
    (*outer, last) = loops[:count]
    reducing = loops[count:]
    if (lanes := _lanes(sch, last, cpu)) == 1:  # LLVM may still find vectors in it
        if threaded:
            sch.parallel(fuse(sch, outer if outer and not reducing else [*outer, last]))
        return
    vectors = largest_divisor(stages.extent(sch, last) // lanes, 8) if reducing else 1
    last, columns = sch.split(last, [None, vectors * lanes])
    if reducing:
        sch.reorder(*reducing, columns)
    if threaded:
        sch.parallel(fuse(sch, [*outer, last]))
    stages.unroll_into_vectors(sch, [], columns, lanes)
    if reducing:
        sch.decompose_reduction(block, reducing[0])
