"""Why a schedule primitive is refused. Each rule gives the cause, then the next move."""

import math
import re
from collections.abc import Callable
from difflib import get_close_matches

from mlckit.checks.errors.attempt import Attempt
from mlckit.checks.errors.explanation import Explanation, listed
from mlckit.ir import blocks
from mlckit.ir.program import isolate
from mlckit.ir.records import Block, Loop
from mlckit.ir.trace import is_handle

Lines = tuple[str, ...]
Rule = Callable[[Attempt], Lines]
_RULES: list[tuple[str, Rule]] = []

_SCOPES = '"global", "shared" or "local"'
_AXES = "blockIdx, threadIdx or vthread, with .x, .y or .z"
_REBUILD_LOOPS = ("compute_at", "reverse_compute_at", "compute_inline", "reverse_compute_inline")
_CONSUME_LOOPS = ("split", "fuse", "merge", "loop_partition")


def explain(error: Exception) -> Explanation | None:
    if not (attempt := Attempt.of(error)):
        return None
    lines: Lines = ()
    for pattern, rule in _RULES:
        if not lines and re.search(pattern, attempt.reason):
            lines = rule(attempt)
    rows = [*attempt.loops, *attempt.named, *filter(None, [attempt.block])]
    told = lines or tuple(attempt.reason.splitlines()[:4])
    marked = frozenset(row.id for row in rows)
    return Explanation((attempt.headline, *told), attempt.nest, marked, understood=bool(lines))


def _when(pattern: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.append((pattern, rule))
        return rule

    return register


def _says(pattern: str, *lines: str) -> None:
    """{0} and {1} are the loops given, and {block} is the block."""

    def rule(at: Attempt) -> Lines:
        facts = {"block": at.block and at.block.name, "primitive": at.primitive}
        return tuple(line.format(*(loop.name for loop in at.loops), **facts) for line in lines)

    _RULES.append((pattern, rule))


def _quoted(found: list[Block]) -> str:
    return listed(list(dict.fromkeys(f'"{block.name}"' for block in found)))


def _producers(at: Attempt, block: Block) -> list[Block]:
    return [
        b for b in at.nest.blocks if b != block and {*b.writes} & {*block.reads} - {*block.writes}
    ]


def _consumers(at: Attempt, block: Block) -> list[Block]:
    return [b for b in at.nest.blocks if block in _producers(at, b)]


def _is_split_reduction(at: Attempt, block: Block) -> bool:
    """Whether it is an init or an update that decompose_reduction has left."""
    writers = [b for b in at.nest.blocks if {*b.writes} & {*block.writes}]
    return len(writers) > 1 and any(at.reduce_axes(b) and not b.has_init for b in writers)


@_when("no longer exists")
def _stale_handle(at: Attempt) -> Lines:
    handle, steps = at.dead[0], list(at.sch.trace.insts)
    kind = "loop" if "loop" in at.reason else "block"
    who = f"{kind} {name}" if (name := at.variable_for(handle)) else f"that {kind}"
    born = next(n for n, step in enumerate(steps) if any(handle.same_as(o) for o in step.outputs))
    later = [(re.sub(r"\B([A-Z])", r"_\1", step.kind.name).lower(), step) for step in steps[born:]]
    for primitive, step in later:
        given = any(is_handle(value) and handle.same_as(value) for value in step.inputs)
        if given and primitive in _CONSUME_LOOPS:
            names = [name for name in map(at.variable_for, step.outputs) if name]
            rows = [row.name for row in map(at.row_of, step.outputs) if row]
            made = f": {listed(names or rows)}" if names or rows else ""
            return (
                f"An earlier {primitive} consumed {who}, so it no longer exists.",
                f"Use the loops that {primitive} returned{made}.",
            )
        if given and primitive.endswith("inline"):
            return (
                f"An earlier {primitive} removed {who}.",
                "Schedule the block that it went into.",
            )
    rebuilt = [primitive for primitive, _ in later if primitive in _REBUILD_LOOPS]
    cause = f"An earlier step has replaced {who}" + (f", as {rebuilt[-1]} does" if rebuilt else "")
    fetch = "sch.get_loops(block)" if kind == "loop" else "sch.get_sblock(name)"
    return (
        f"{cause}.",
        f"Fetch it again with {fetch}. If you reran a cell, make a new schedule first.",
    )


@_when("Cannot find a block with the name")
def _no_such_block(at: Attempt) -> Lines:
    name, names = at.reason.partition("name: ")[2], [block.name for block in at.nest.blocks]
    if f"{name}_update" in names:
        return (
            f'After decompose_reduction, block "{name}" is called "{name}_update".',
            f'Use "{name}_update" for the update, and "{name}_init" for the init.',
        )
    close = get_close_matches(name, names, n=1) or [n for n in names if n.lower() == name.lower()]
    inlined = any("Inline" in step.kind.name for step in at.sch.trace.insts)
    return (
        f'There is no block "{name}". The blocks are {_quoted(at.nest.blocks[:12]) or "none"}.',
        f'Did you mean "{close[0]}"?' if close else "",
        "A block that was inlined no longer exists." if inlined else "",
    )


@_when(r"Found +\d+ blocks with the name")
def _ambiguous_block(at: Attempt) -> Lines:
    return (
        f'Several blocks are called "{at.reason.partition("name: ")[2]}".',
        "Give each its own name, or keep the handle that the primitive which made it returned.",
    )


@_when("cannot be fulfilled with regard to block")
def _reduction_loop(at: Attempt) -> Lines:
    loop, block = at.loops[0], at.named[0]
    axes = [axis.name for axis in at.reduce_axes(block) if loop.id in axis.loops]
    if not axes:
        return ()
    cause = (
        f'Loop {loop.name} is a reduction loop: it drives {listed(axes)} in block "{block.name}", '
        f"so its iterations all update the same element of {listed(list(block.writes))}."
    )
    if at.primitive == "bind":
        return cause, "A reduction loop can be bound only to threadIdx. Bind a spatial loop here."
    verb = "parallel" if at.primitive == "parallel" else "vectorized"
    around = at.nest.loops_around(block)
    spatial = [o.name for o in around if all(o.id not in a.loops for a in at.reduce_axes(block))]
    instead = f" ({listed(spatial)})" if spatial else ""
    return (
        cause,
        f"A reduction loop cannot be {verb}. Choose a spatial loop{instead}, or use rfactor.",
    )


@_when("compact dataflow|is not a complete block|is not a reduction block")
def _not_well_declared(at: Attempt) -> Lines:
    block = at.named[0]
    faults = [
        f
        for f in blocks.misdeclared_axes(isolate(at.sch.mod, at.nest.name))
        if f.block == block.name
    ]
    lines = [
        f'Block "{block.name}" declares {f.axis} a reduction, but {f.axis} indexes {f.target}, so '
        "it must be spatial."
        if f.declared == "reduce"
        else (
            f'Block "{block.name}" declares {f.axis} spatial, but every {f.axis} updates '
            f"{f.target}, so it must be a reduction."
        )
        for f in faults[:2]
    ]
    if at.primitive == "decompose_reduction" and not block.has_init and not lines:
        done = " It has been split off already." * _is_split_reduction(at, block)
        return (
            f'Block "{block.name}" has no T.init to split off.{done}',
            "Choose a block that has one.",
        )
    if _is_split_reduction(at, block) and not lines:
        by_hand = not any(step.kind.name == "DecomposeReduction" for step in at.sch.trace.insts)
        return (
            f"The reduction into {listed(list(block.writes))} has its init in a block of its own, "
            f'so TVM no longer sees "{block.name}" as one whole reduction.',
            "Set the starting value in T.init, inside the reduction's block."
            if by_hand
            else f"Call {at.primitive} before decompose_reduction.",
        )
    if not block.has_init and (at.reduce_axes(block) or lines):
        lines.append(
            "The block also needs T.init, to set its starting value."
            if lines
            else (
                f'Block "{block.name}" is a reduction, but has no T.init to set its starting value.'
            )
        )
    if lines:
        return (*lines, "Mend the block's declaration, then schedule it again.")
    writers = [b for b in at.nest.blocks if {*b.writes} & {*block.writes}]
    if len(writers) > 1:
        return _several_writers(at, block.writes[0])
    if {*block.reads} & {*block.writes} and not block.has_init:
        return (
            f'Block "{block.name}" reads {listed(list(block.writes))}, which it also writes, and '
            "is no reduction.",
            "Write the result to another buffer, or declare a reduce axis with T.init.",
        )
    return ()


def _several_writers(at: Attempt, buffer: str) -> Lines:
    writers = [block for block in at.nest.blocks if buffer in block.writes]
    split = bool(writers) and _is_split_reduction(at, writers[0])
    return (
        f"{at.primitive} needs {buffer} to have one writer, but {_quoted(writers)} write it.",
        f"Call {at.primitive} before decompose_reduction."
        if split
        else "Give each block its own buffer.",
    )


_when("written by single block")(lambda at: _several_writers(at, at.reason.split()[2]))


@_when("is an output block")
def _output_block(at: Attempt) -> Lines:
    block = at.named[0]
    old = set(blocks.unschedulable_buffers(isolate(at.sch.mod, at.nest.name))) & {*block.writes}
    if old:
        return (
            f'{listed(sorted(old))} is made with T.alloc_buffer, so schedules take "{block.name}" '
            "for an output block.",
            "T.alloc_buffer is now T.sblock_alloc_buffer for a buffer that blocks share.",
        )
    producers = _producers(at, block)
    reverse = (
        "reverse_compute_at" if any(map(at.reduce_axes, producers)) else f"reverse_{at.primitive}"
    )
    role = f"is the consumer of {_quoted(producers)}, and " if producers else ""
    return (
        f'Block "{block.name}" {role}writes the output {listed(list(block.writes))}. '
        f"{at.primitive} moves a producer into its consumer.",
        f"To move a consumer into its producer, use {reverse}."
        if producers
        else "Give it a stage to move first, with cache_write.",
    )


@_when(r"requires all the (consumer|producer)\(s\)")
def _not_under_the_loop(at: Attempt) -> Lines:
    block, loop, forward = at.block, at.loops[0], at.primitive == "compute_at"
    assert block
    needs, other = (_consumers, _producers) if forward else (_producers, _consumers)
    role, twin = ("consumer", "reverse_compute_at") if forward else ("producer", "compute_at")
    outside = [b for b in needs(at, block) if loop.id not in b.around] or at.named
    opposite = [b for b in other(at, block) if loop.id in b.around]
    return (
        f'{at.primitive} needs every {role} of "{block.name}" inside loop {loop.name}, '
        f"but {_quoted(outside)} is outside it.",
        f'Loop {loop.name} holds {_quoted(opposite)}, of which "{block.name}" is the {role}: use '
        f"{twin}."
        if opposite
        else f"Choose a loop around {_quoted(outside)}.",
    )


@_when("loop not to be the ancestor of block")
def _own_loop(at: Attempt) -> Lines:
    block, loop = at.block, at.loops[0]
    assert block
    role = "consumer" if at.primitive == "compute_at" else "producer"
    others = (_consumers if role == "consumer" else _producers)(at, block)
    place = (
        "is already inside" if loop.id in block.around else "is not in the same enclosing block as"
    )
    return (
        f'Block "{block.name}" {place} loop {loop.name}.',
        f"Choose a loop of its {role}, {_quoted(others)}."
        if others
        else f"It has no {role} to move to.",
    )


@_when("higher than all the loops related to reduce")
def _too_deep(at: Attempt) -> Lines:
    block = at.named[0]
    reducing = {loop for axis in at.reduce_axes(block) for loop in axis.loops}
    top = next(loop for loop in at.nest.loops_around(block) if loop.id in reducing)
    return (
        f"Loop {at.loops[0].name} is inside the reduction loop {top.name}, so the init of "
        f'"{block.name}" would run again in each {top.name}.',
        f"Choose the outermost reduction loop, {top.name}, or a loop above it.",
    )


@_when("product of factors is not larger")
def _factors_too_small(at: Attempt) -> Lines:
    loop, factors = (
        at.loops[0],
        [int(at.sch.get(f)) if is_handle(f) else int(f) for f in at.arguments["factors"]],
    )
    product = math.prod(factors)
    return (
        f"The factors must cover the extent of loop {loop.name}, which is {loop.extent}, "
        f"but {' × '.join(map(str, factors))} is only {product}.",
        f"Put None for one factor, and TVM works it out: factors={[None, *factors[1:]]}.",
    )


@_when("has annotation or thread binding")
def _annotated(at: Attempt) -> Lines:
    loop = next(loop for loop in at.loops if loop.thread or loop.annotations)
    state = (
        f"is bound to {loop.thread}" if loop.thread else f"has the annotation {loop.annotations[0]}"
    )
    return (
        f"Loop {loop.name} {state}.",
        f"Call {at.primitive} first, and bind or annotate afterwards.",
    )


@_when("can't be fused because the outer loop")
def _not_neighbours(at: Attempt) -> Lines:
    outer, inner = next(
        (a, b) for a, b in zip(at.loops, at.loops[1:], strict=False) if b.around[-1:] != (a.id,)
    )
    move = "Choose two loops of one block, with the outer one first."
    if inner.id in outer.around:
        move = f"Loop {inner.name} is the outer one: name it first, or reorder them."
    elif outer.id in inner.around:
        move = "Bring them together with reorder first."
    return f"Loop {inner.name} is not directly inside loop {outer.name}.", move


@_when("is not the only child|non-single-branch")
def _imperfect_nest(at: Attempt) -> Lines:
    outer, *_, inner = sorted(at.loops, key=lambda loop: loop.depth)
    between = [block for block in at.inside(outer) if inner.id not in block.around]
    return (
        f"Loop {outer.name} holds more than loop {inner.name}: "
        f"{_quoted(between) or 'another statement'} is there too.",
        f"Call {at.primitive} before the compute_at or decompose_reduction that put it there.",
    )


@_when("`buffer_index` is required")
def _no_such_buffer(at: Attempt) -> Lines:
    block, reads = at.named[0], "read regions" in at.reason
    choices = [f"{n} for {name}" for n, name in enumerate(block.reads if reads else block.writes)]
    verb = "reads" if reads else "writes"
    return (
        f'The index counts the buffers that block "{block.name}" {verb}, from 0.',
        f"Use {', '.join(choices)}." if choices else f"It {verb} none.",
    )


@_when("only allowed to read a single buffer|only a single producer block")
def _no_single_producer(at: Attempt) -> Lines:
    block = at.block or at.named[0]
    producers = _producers(at, block)
    if len(producers) != 1:
        has = f"has several: {_quoted(producers)}" if producers else "has none"
        return (
            f'Block "{block.name}" needs exactly one producer to go into, but {has}.',
            "Use compute_inline on a producer, or reverse_compute_at.",
        )
    (producer,) = producers
    why = (
        "is a reduction, whose values are not final until its loops end"
        if at.reduce_axes(producer)
        else "is not the only block to write its buffer, or has other consumers"
    )
    return (
        f'Its producer "{producer.name}" {why}.',
        f'Keep "{block.name}" a block, and move it with reverse_compute_at.',
    )


@_when("ancestor of block")
def _foreign_loop(at: Attempt) -> Lines:
    block: Block = at.named[0]
    around: list[Loop] = at.nest.loops_around(block)
    return (
        f'Loop {at.loops[0].name} is not around block "{block.name}".',
        f"Choose one of its own loops ({', '.join(loop.name for loop in around)}), from "
        f'sch.get_loops("{block.name}").',
    )


@_when("tensor intrin|[Tt]ensorize")
def _unlike_the_intrinsic(at: Attempt) -> Lines:
    """TVM prints both programs, and only then says how they differ."""
    lines = at.reason.splitlines()
    differences = [line for line in lines if re.search(r"mismatch| vs\.? |differ|not match", line)]
    if at.primitive != "tensorize" or not differences:
        return ()
    return (
        "The block does not match the intrinsic's description.",
        *differences[-2:],
        "Its loops, their extents, and each buffer's scope and dtype must all be the same.",
    )


_says(
    "has init statement",
    'Block "{block}" is a reduction. Only a block that computes each element in one statement can '
    "be inlined.",
    "Use compute_at or reverse_compute_at to bring it and its neighbour together.",
)
_says(
    "body of the inlined block should be",
    'Block "{block}" is not one plain assignment with an element of its own for each element that '
    "it reads or writes.",
    "Inline before splitting, or move the block with compute_at or reverse_compute_at.",
)
_says(
    "TensorRegion pattern match failed",
    'Block "{block}" reads its producer at a sum of indices, as a window does. TVM cannot work '
    "back from that.",
    "Move the producer instead, with compute_at.",
)
_says("storage scope .* is invalid", "That is not a memory scope.", f"Use {_SCOPES}.")
_says("Unknown threadscope", "That is not a GPU axis.", f"Use {_AXES}.")
_says(
    "required to be positive",
    "Each factor for loop {0} must be 1 or more.",
    "Use None for the one that TVM should work out.",
)
_says("Only one factor", "Only one factor for loop {0} can be None.", "Give the others as numbers.")
_says("multiple times", "A loop is named more than once.", "Name each loop once, outermost first.")
_says(
    "not under the same scope|not in a chain",
    "Loops {0} and {1} are not in one nest, one inside the other.",
    "Take them from one call to sch.get_loops. Two blocks' loops can have the same name.",
)
_says(
    "does not know which function|Missing func_name|work_on",
    "The module has several functions, and the schedule does not know which is meant.",
    'Call sch.work_on("name") first, or pass func_name=.',
)
