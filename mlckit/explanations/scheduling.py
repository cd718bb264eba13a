"""Rules for a schedule primitive whose transformation is not legal for this program.

Each rule restates TVM's reason with the program's own loops and blocks, and says what to try.
"""

import math
import re
from collections.abc import Collection
from itertools import pairwise

from tvm import s_tir

from mlckit.explanations import Mistake, Phase, rule, rules_in
from mlckit.explanations.primitives import Attempt, quoted_names, reduction_loops
from mlckit.ir import blocks
from mlckit.ir.nest import is_handle, read_nest
from mlckit.ir.program import as_module, isolate
from mlckit.ir.records import Block
from mlckit.text import listed


@rule(Phase.SCHEDULE, "cannot be fulfilled with regard to block")
def reduction_loop(at: Attempt) -> Mistake | None:
    """Explain a reduction loop that is made parallel, vectorized or bound to blockIdx."""
    loop = at.loops[0]
    block = at.named[0]
    if not (axes := [axis.name for axis in at.reduce_axes(block) if loop.id in axis.loops]):
        return None
    drives = f'it drives {listed(axes)} in block "{block.name}"'
    effect = f"its iterations all update the same element of {listed(block.writes)}"
    cause = f"Loop {loop.name} is a reduction loop: {drives}, so {effect}."
    if at.primitive == "bind":
        return Mistake(
            cause, "A reduction loop can be bound only to threadIdx. Bind a spatial loop here."
        )
    verb = "parallel" if at.primitive == "parallel" else "vectorized"
    reducing = reduction_loops(at.nest, block)
    spatial = listed(other.name for other in at.nest.loops_around(block) if other not in reducing)
    instead = f" ({spatial})" if spatial else ""
    return Mistake(
        cause, f"A reduction loop cannot be {verb}. Choose a spatial loop{instead}, or use rfactor."
    )


@rule(Phase.SCHEDULE, "compact dataflow|is not a complete block|is not a reduction block")
def not_well_declared(at: Attempt) -> Mistake | None:
    """Explain a block that TVM sees as neither a complete block nor a reduction."""
    block = at.named[0]
    found = blocks.misdeclared_axes(isolate(at.sch.mod, at.nest.name))

    who = f'Block "{block.name}"'
    outputs = listed(block.writes)
    fix = "Fix the block's declaration, then schedule it again."
    if lines := [_misdeclared(axis) for axis in found if axis.block == block.name][:2]:
        if not block.has_init:
            lines.append("The block also needs T.init, to set its starting value.")
        return Mistake("\n".join(lines), fix)
    if at.primitive == "decompose_reduction" and not block.has_init:
        done = " It has been split off already." if _is_split_reduction(at, block) else ""
        return Mistake(f"{who} has no T.init to split off.{done}", "Choose a block that has one.")
    if at.primitive == "vectorize" and (init := _init_without_a_loop(at, block)):
        loop = at.loops[0]
        inner = [other.name for other in at.nest.loops_around(block) if loop.id in other.around]
        return Mistake(
            f'Block "{init.name}" has no loop of its own to vectorize. Loop {loop.name} is outside '
            f'the reduction loop {inner[0]}, so it holds "{block.name}" too.',
            f"Before decompose_reduction, use reorder to put the loops in the order "
            f"{', '.join([*inner, loop.name])}. The init then gets its own copy of {loop.name}.",
        )
    if _is_split_reduction(at, block):
        effect = f'TVM no longer sees "{block.name}" as one whole reduction'
        cause = f"The reduction into {outputs} has its init in a block of its own, so {effect}."
        if _was_decomposed(at):
            return Mistake(cause, f"Call {at.primitive} before decompose_reduction.")
        return Mistake(cause, "Set the starting value in T.init, inside the reduction's block.")
    if not block.has_init and at.reduce_axes(block):
        return Mistake(f"{who} is a reduction, but has no T.init to set its starting value.", fix)
    if len(_writers(at, block.writes)) > 1:
        return _several_writers(at, block.writes[0])
    if {*block.reads} & {*block.writes} and not block.has_init:
        return Mistake(
            f"{who} reads {outputs}, which it also writes, and is no reduction.",
            "Write the result to another buffer, or declare a reduce axis with T.init.\n"
            "For a running sum, put its loop inside the block, and start the block with "
            "T.reads of its inputs alone, and T.writes.",
        )
    return None


@rule(Phase.SCHEDULE, "written by single block")
def not_the_only_writer(at: Attempt) -> Mistake:
    return _several_writers(at, at.message.split()[2])


@rule(Phase.SCHEDULE, "is an output block")
def output_block(at: Attempt) -> Mistake:
    """Explain an attempt to move or inline the block that writes the function's output."""
    block = at.named[0]
    outdated = blocks.unschedulable_buffers(isolate(at.sch.mod, at.nest.name))
    if old := sorted({*outdated} & {*block.writes}):
        effect = f'schedules take "{block.name}" for an output block'
        return Mistake(
            f"{listed(old)} is made with T.alloc_buffer, so {effect}.",
            "T.alloc_buffer is now T.sblock_alloc_buffer for a buffer that blocks share.",
        )
    producers = _producers(at, block)
    role = f"is the consumer of {quoted_names(producers)}, and " if producers else ""
    cause = (
        f'Block "{block.name}" {role}writes the output {listed(block.writes)}. '
        f"{at.primitive} moves a producer into its consumer."
    )
    if not producers:
        return Mistake(cause, "Give it a stage to move first, with cache_write.")
    primitive = "compute_at" if any(map(at.reduce_axes, producers)) else at.primitive
    return Mistake(cause, f"To move a consumer into its producer, use reverse_{primitive}.")


@rule(Phase.SCHEDULE, r"requires all the (consumer|producer)\(s\)")
def not_under_the_loop(at: Attempt, role: str) -> Mistake:
    """Explain a move to a loop that does not hold the block's consumers or producers."""
    block = at.block
    loop = at.loops[0]
    needs, other = (_consumers, _producers) if role == "consumer" else (_producers, _consumers)
    outside = quoted_names([b for b in needs(at, block) if loop.id not in b.around] or at.named)
    cause = (
        f'{at.primitive} needs every {role} of "{block.name}" inside loop {loop.name}, but '
        f"{outside} is outside it."
    )
    if held := quoted_names(b for b in other(at, block) if loop.id in b.around):
        opposite = "reverse_compute_at" if role == "consumer" else "compute_at"
        return Mistake(
            cause,
            f'Loop {loop.name} holds {held}, of which "{block.name}" is the {role}: '
            f"use {opposite}.",
        )
    return Mistake(cause, f"Choose a loop around {outside}.")


@rule(Phase.SCHEDULE, "loop not to be the ancestor of block")
def own_loop(at: Attempt) -> Mistake:
    """Explain a move of a block to one of its own loops."""
    block = at.block
    loop = at.loops[0]
    role = "consumer" if at.primitive == "compute_at" else "producer"
    others = quoted_names((_consumers if role == "consumer" else _producers)(at, block))
    place = "already inside" if loop.id in block.around else "not in the same enclosing block as"
    return Mistake(
        f'Block "{block.name}" is {place} loop {loop.name}.',
        f"Choose a loop of its {role}, {others}." if others else f"It has no {role} to move to.",
    )


@rule(Phase.SCHEDULE, "higher than all the loops related to reduce")
def init_too_deep(at: Attempt) -> Mistake:
    """Explain decompose_reduction at a loop inside the outermost reduction loop."""
    block = at.named[0]
    top = reduction_loops(at.nest, block)[0].name
    effect = f'the init of "{block.name}" would run again in each {top}'
    return Mistake(
        f"Loop {at.loops[0].name} is inside the reduction loop {top}, so {effect}.",
        f"Choose the outermost reduction loop, {top}, or a loop above it.",
    )


@rule(Phase.SCHEDULE, "product of factors is not larger")
def factors_too_small(at: Attempt) -> Mistake:
    factors = [int(at.sch.get(f)) if is_handle(f) else int(f) for f in at.arguments["factors"]]
    extent = f"the extent of loop {at.loops[0].name}, which is {at.loops[0].extent}"
    product = f"{' × '.join(map(str, factors))} is only {math.prod(factors)}"
    if factors[1:]:
        cause = f"The factors must cover {extent}, but {product}."
    else:
        cause = f"A split makes one loop for each factor, and together they must cover {extent}."
    fixed = [None, *(factors[1:] or factors)]
    return Mistake(cause, f"Put None for one factor, and TVM works it out: factors={fixed}.")


@rule(Phase.SCHEDULE, "has annotation or thread binding")
def annotated_loop(at: Attempt) -> Mistake:
    """Explain a loop that cannot be transformed because it is already bound or annotated."""
    loop = next(loop for loop in at.loops if loop.thread or loop.annotations)
    state = (
        f"is bound to {loop.thread}" if loop.thread else f"has the annotation {loop.annotations[0]}"
    )
    return Mistake(
        f"Loop {loop.name} {state}.", f"Call {at.primitive} first, and bind or annotate afterwards."
    )


@rule(Phase.SCHEDULE, "can't be fused because the outer loop")
def not_neighbours(at: Attempt) -> Mistake:
    """Explain a fuse of loops that are not directly nested."""
    outer, inner = next((a, b) for a, b in pairwise(at.loops) if b.around[-1:] != (a.id,))
    cause = f"Loop {inner.name} is not directly inside loop {outer.name}."
    if inner.id in outer.around:
        return Mistake(
            cause, f"Loop {inner.name} is the outer one: name it first, or reorder them."
        )
    if outer.id in inner.around:
        return Mistake(cause, "Bring them together with reorder first.")
    return Mistake(cause, "Choose two loops of one block, with the outer one first.")


@rule(Phase.SCHEDULE, "is not the only child|non-single-branch")
def imperfect_nest(at: Attempt) -> Mistake:
    """Explain a fuse or a reorder of loops that have other statements between them."""
    outer, *_, inner = sorted(at.loops, key=lambda loop: loop.depth)
    between = [block for block in at.inside(outer) if inner.id not in block.around]
    extra = quoted_names(between) or "another statement"
    return Mistake(
        f"Loop {outer.name} holds more than loop {inner.name}: {extra} is there too.",
        f"Call {at.primitive} before the compute_at or decompose_reduction that put it there.",
    )


@rule(Phase.SCHEDULE, "only allowed to read a single buffer|only a single producer block")
def no_single_producer(at: Attempt) -> Mistake:
    """Explain reverse_compute_inline of a block without one elementwise producer."""
    block = at.block
    if len(producers := _producers(at, block)) != 1:
        has = f"has several: {quoted_names(producers)}" if producers else "has none"
        return Mistake(
            f'Block "{block.name}" needs exactly one producer to go into, but {has}.',
            "Use compute_inline on a producer, or reverse_compute_at.",
        )
    who = f'Its producer "{producers[0].name}"'
    if at.reduce_axes(producers[0]):
        cause = f"{who} is a reduction, whose values are not final until its loops end."
    else:
        cause = f"{who} is not the only block to write its buffer, or has other consumers."
    return Mistake(cause, f'Keep "{block.name}" a block, and move it with reverse_compute_at.')


@rule(Phase.SCHEDULE, "ancestor of block")
def foreign_loop(at: Attempt) -> Mistake:
    """Explain a loop that does not enclose the block that it is given with."""
    block = at.named[0]
    own = ", ".join(loop.name for loop in at.nest.loops_around(block))
    return Mistake(
        f'Loop {at.loops[0].name} is not around block "{block.name}".',
        f'Choose one of its own loops ({own}), from sch.get_loops("{block.name}").',
    )


@rule(Phase.SCHEDULE, "TensorRegion pattern match failed")
def cannot_infer_region(at: Attempt) -> Mistake:
    """Explain a move for which TVM cannot infer the region that the block must compute."""
    if at.primitive == "compute_at":
        return Mistake(
            f'Block "{at.block.name}" does not write one element for each value of its axes, so '
            "TVM cannot cut it to fit a loop.",
            "Leave it where it is, and move its consumer instead, with reverse_compute_at.",
        )
    return Mistake(
        f'Block "{at.block.name}" reads its producer at a sum of indices, as a window does. TVM '
        "cannot work back from that.",
        "Move the producer instead, with compute_at.",
    )


@rule(Phase.SCHEDULE, "only one child block")
def not_one_block(at: Attempt) -> Mistake:
    loop = at.loops[0]
    return Mistake(
        f"{at.primitive} needs loop {loop.name} to hold one block, but it holds "
        f"{quoted_names(at.inside(loop))}.",
        "Choose a loop further in. For a tile, first reorder its own loops to be the innermost.",
    )


@rule(Phase.SCHEDULE, "rfactor is .* not to be touched by any data parallel")
def rfactor_of_a_spatial_loop(at: Attempt) -> Mistake:
    axes = [axis for block in at.inside(at.loops[0]) for axis in at.reduce_axes(block)]
    reducing = [loop.name for axis in axes for loop in at.nest.loops_of(axis)]
    return Mistake(
        f"rfactor makes partial sums along a reduction loop, but {at.loops[0].name} is spatial.",
        f"Choose a reduction loop: {listed(reducing)}." if reducing else "It holds no reduction.",
    )


@rule(Phase.SCHEDULE, "tensor intrin|[Tt]ensorize")
def intrinsic_mismatch(at: Attempt) -> Mistake | None:
    """Explain a block that does not match the description of a tensor intrinsic."""
    inside = at.inside(at.loops[0]) if at.loops else [at.row_of(at.arguments["block_or_loop"])]
    intrinsic = s_tir.TensorIntrin.get(at.arguments["tensor_intrin"]).desc
    described = read_nest(as_module(intrinsic), "main")
    starts = [block for block in inside if isinstance(block, Block) and block.has_init]
    if starts and not any(block.has_init for block in described.blocks):
        return Mistake(
            f'Block "{starts[0].name}" still has its init, and the intrinsic only updates.',
            "Split the init off first, with decompose_reduction at the outer reduction loop.",
        )
    lines = at.message.splitlines()  # TVM prints both programs, and only then how they differ
    differences = [line for line in lines if re.search(r"mismatch| vs\.? |differ|not match", line)]
    if not differences:
        return None
    advice = re.sub(r"op->|rhs->|\w+Node ", "", differences[-1])
    if "buffers do not match" in differences[-1]:
        scopes = listed(f"{buffer.scope} for {buffer.name}" for buffer in described.buffers)
        advice += f"\nThe intrinsic's scopes are {scopes}."
    advice += "\nIts loops, their extents, and each buffer's scope and dtype must all be the same."
    return Mistake("The block does not match the intrinsic's description.", advice)


def _producers(at: Attempt, block: Block) -> list[Block]:
    """Return the other blocks that write a buffer which this block only reads."""
    inputs = {*block.reads} - {*block.writes}
    return [other for other in _writers(at, inputs) if other != block]


def _consumers(at: Attempt, block: Block) -> list[Block]:
    return [b for b in at.nest.blocks if block in _producers(at, b)]


def _is_split_reduction(at: Attempt, block: Block) -> bool:
    """Return whether a block is the init or the update of a decomposed reduction."""
    writers = _writers(at, block.writes)
    return len(writers) > 1 and any(at.reduce_axes(b) and not b.has_init for b in writers)


def _was_decomposed(at: Attempt) -> bool:
    return "decompose_reduction" in dict(at.history)


def _init_without_a_loop(at: Attempt, update: Block) -> Block | None:
    """Return the init block that sits directly in the given loop, beside its update."""
    loop = at.loops[0]
    init, *others = at.inside(loop)
    if not _was_decomposed(at) or others != [update] or init.writes != update.writes:
        return None
    is_reduced = any(other.around == init.around for other in reduction_loops(at.nest, update))
    return init if init.around[-1] == loop.id and is_reduced else None


def _misdeclared(found: blocks.MisdeclaredAxis) -> str:
    """Describe an axis whose declared kind contradicts how the block uses it."""
    axis = found.axis
    opening = f'Block "{found.block}" declares {axis}'
    if found.declared == "reduce":
        return f"{opening} a reduction, but {axis} indexes {found.target}, so it must be spatial."
    return f"{opening} spatial, but every {axis} updates {found.target}, so it must be a reduction."


def _several_writers(at: Attempt, buffer: str) -> Mistake:
    writers = _writers(at, [buffer])
    cause = (
        f"{at.primitive} needs {buffer} to have one writer, but {quoted_names(writers)} write it."
    )
    if writers and _is_split_reduction(at, writers[0]):
        return Mistake(cause, f"Call {at.primitive} before decompose_reduction.")
    return Mistake(cause, "Give each block its own buffer.")


def _writers(at: Attempt, buffers: Collection[str]) -> list[Block]:
    """Return the blocks that write any of the named buffers."""
    return [block for block in at.nest.blocks if {*block.writes} & {*buffers}]


RULES = rules_in(globals())
