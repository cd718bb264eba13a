"""Finds the mistakes that keep a GPU program from launching, without running it.

These are wrong thread bindings, launch sizes or memory over a limit, and illegal calls. TVM
compiles nearly all of them without complaint.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, combinations

from tvm import s_tir, tirx

from mlckit.gpu.instruction_set import INSTRUCTIONS, Argument, duplicate_definition
from mlckit.gpu.lowered import footprints, host_allocated_buffers, overwide_vectors
from mlckit.gpu.lowering import MAX_SHARED_BYTES, MAX_THREADS
from mlckit.gpu.origins import Origins, block_name, buffer_names
from mlckit.gpu.records import (
    WARP,
    Address,
    Allocate,
    Const,
    Declare,
    Expr,
    Footprint,
    Function,
    Op,
    Statement,
    expressions_in,
    statements_in,
)
from mlckit.ir.findings import Finding
from mlckit.ir.kernels import has_nested_kernel, is_tirx, missing_call, with_launches
from mlckit.ir.nest import read_nest
from mlckit.ir.nodes import (
    Dependencies,
    Node,
    constant,
    find,
    key,
    loads,
    loops_in,
    stores_in,
    thread_of,
    walk,
)
from mlckit.ir.program import Module
from mlckit.ir.signature import shape_of

MAX_LOCAL_BYTES = 512 * 1024
_UNDER_THE_LOOPS = (
    "All of its uses must lie under the bound loops, and those must drive spatial axes."
)
_MAX_EXTENTS = {
    "blockIdx.x": 2**31 - 1,
    "blockIdx.y": 65535,
    "blockIdx.z": 65535,
    "threadIdx.x": MAX_THREADS,
    "threadIdx.y": MAX_THREADS,
    "threadIdx.z": 64,
}


_REDUCTIONS = ("cuda.warp_reduce", "cuda.cta_reduce")


def check_bindings(module: Module) -> Iterator[Finding]:
    """Yield findings about a program's thread bindings and launch sizes, before lowering."""
    func = module["main"]
    by_hand = is_tirx(func)
    if by_hand and (call := missing_call(func)):
        advice = "Start with T.device_entry(), then T.cta_id([blocks]) and T.thread_id([threads])."
        yield _binding_error(f"This kernel never calls {call}, so it cannot be launched.", advice)
        return
    if has_nested_kernel(func):
        advice = 'Give each its own `with T.attr({"tirx.device_entry": True}):`, equally indented.'
        yield _binding_error("One kernel starts inside another.", advice)
        return
    bindings, stores = read_bindings(module)
    # A virtual thread is only a loop that TVM unrolls, so it has none of these limits.
    real = [binding for binding in bindings if not binding.axis.startswith("vthread")]
    if not real:
        yield _binding_error(
            "No loop is bound to a GPU thread, so TVM makes no kernel.",
            'Split a loop, then bind its parts with sch.bind(outer, "blockIdx.x") and '
            'sch.bind(inner, "threadIdx.x").',
        )
        return
    yield from _check_placement(stores, module)
    for kernel in {binding.kernel for binding in real}:
        yield from _check_extents([b for b in real if b.kernel == kernel], by_hand)


def check_memory(module: Module, lowered: Module) -> Iterator[Finding]:
    """Yield findings about a program's memory. Only lowering shows how far buffers shrink."""
    for dtype in overwide_vectors(lowered):
        yield _limit_error(
            f"A vectorized loop makes a {dtype}, but CUDA's vectors have at most 4 lanes.",
            "Vectorize a loop of at most 4.",
        )
    for name, scope in host_allocated_buffers(lowered):
        if name not in buffer_names(module):
            yield _reduction_alone(read_bindings(module)[0])
            continue
        yield _binding_error(
            f"{name} is in {scope} memory, but TVM allocates it on the host, outside the kernel.",
            "Allocate it after T.device_entry()." if is_tirx(module["main"]) else _UNDER_THE_LOOPS,
        )
    for footprint in footprints(lowered).values():
        for name, _ in footprint.unplaced:
            yield _binding_error(
                f"{name} lives inside one kernel, but a kernel cannot allocate global memory.",
                'Use set_scope: "local" if each thread has its own, "shared" if a block shares it.',
            )
        for scope, owner, buffers, limit in (
            ("shared", "block", footprint.static, MAX_SHARED_BYTES),
            ("local", "thread", footprint.local, MAX_LOCAL_BYTES),
        ):
            if buffers.bytes > limit:
                yield _limit_error(
                    f"Each {owner} needs {buffers.bytes:,} bytes of {scope} memory; "
                    f"the limit is {limit:,}.",
                    "Use smaller tiles, or compute_at a loop further in.",
                    f"{buffers}.",
                )
        yield from _check_static_and_dynamic(footprint)


def check_shared_limit(lowered: Module, card: str, limit: int) -> list[Finding]:
    """Return a finding for each kernel with dynamic shared memory beyond this card's limit."""
    return [
        _limit_error(
            f"Each block needs {footprint.shared_bytes:,} bytes of shared memory; "
            f"the limit is {limit:,}.",
            "Use smaller tiles, or compute_at a loop further in.",
            f"That is the limit, with dynamic shared memory, of {card}.",
        )
        for footprint in footprints(lowered).values()
        if footprint.dynamic and footprint.shared_bytes > limit
    ]


def check_calls(functions: Iterable[Function], module: Module) -> Iterator[Finding]:
    """Yield a finding for the first call that breaks the rules in the instruction table."""
    reductions: set[tuple[str, object, object]] = set()
    for statement, call, arguments in chain.from_iterable(map(_calls, functions)):
        name = "cp.async" if call.name == "copy" else f"T.{call.name}"
        problems = [INSTRUCTIONS[call.name].problem(arguments)]
        if call.name in _REDUCTIONS:
            operation = arguments[1].value
            name = name.replace("reduce", str(operation or "reduce"))
            reduction = call.name, operation, arguments[2].value
            problems += [duplicate_definition(reduction, other) for other in reductions]
            reductions.add(reduction)
        for problem in filter(None, problems):
            cause = f"CUDA does not allow this use of {name}: {problem.reason}."
            evidence = f"In {Origins(module).quote(statement)}\n"
            evidence += f"The rule is from {INSTRUCTIONS[call.name].source}."
            yield Finding("error", cause, evidence, problem.advice)
            return


@dataclass(frozen=True)
class Binding:
    """A loop that is bound to a thread or block axis."""

    loop: str
    axis: str  # such as "threadIdx.x"
    extent: int | None
    kernel: int  # each outermost bound loop becomes one kernel
    around: tuple[str, ...]  # the loops outside it, outermost first
    reduces: bool  # whether it is the outermost of its kernel, and drives a reduction axis


@dataclass(frozen=True)
class BoundStore:
    """One store, with the bound loops that it runs under."""

    block: str
    kernel: int | None  # None on the host
    uses: tuple[Binding, ...]  # the bindings whose variables the store depends on
    on_chip: tuple[tuple[int, str, str], ...]  # shared and local buffers: identity, name, scope


def read_bindings(module: Module) -> tuple[list[Binding], list[BoundStore]]:
    """Return a program's thread bindings and its stores, before lowering erases the loops."""
    body = with_launches(module)["main"].body
    depends = Dependencies(body)
    kernels = dict[int, int]()
    bindings: dict[int, Binding] = {}
    stores = []
    axes = [axis for block in find(body, s_tir.SBlock) for axis in block.iter_vars]
    reduced = depends.of([axis.var for axis in axes if axis.iter_type == tirx.IterVar.CommReduce])
    for stmt, path in walk(body):
        bound = [(outer, thread) for outer in (*path, stmt) if (thread := thread_of(outer))]
        kernel = kernels.setdefault(key(bound[0][0]), len(kernels)) if bound else None
        if kernel is not None and (thread := thread_of(stmt)):
            var, axis, extent = thread
            around = tuple(str(loop.loop_var.name) for loop in loops_in(path))
            reduces = len(bound) == 1 and key(var) in reduced
            bindings[key(stmt)] = Binding(
                str(var.name), axis, constant(extent), kernel, around, reduces
            )
        if isinstance(stmt, tirx.BufferStore):
            needs = depends.of([stmt.buffer, *stmt.indices, stmt.value])
            uses = tuple(bindings[key(loop)] for loop, thread in bound if key(thread[0]) in needs)
            buffers = [stmt.buffer, *(load.source for load in loads(stmt))]
            on_chip = [(key(b), str(b.name), b.scope()) for b in buffers if b.scope() != "global"]
            if kernel is not None or not all(map(_is_scalar_variable, buffers)):
                stores.append(BoundStore(block_name(path), kernel, uses, tuple(on_chip)))
    return list(bindings.values()), stores


def exchanges_indices(module: Module) -> bool:
    """Return whether an index or a condition may depend on a value from another thread."""
    body = module["main"].body
    stores = stores_in(body)
    common = {key(store.buffer) for store in stores if store.buffer.scope() != "local"}
    steering = [access.indices for access in (*stores, *loads(body))]
    steering += [branch.condition for branch in find(body, tirx.IfThenElse, tirx.While)]
    suspects = [*loads(steering), *(load for load in loads(body) if "int" in str(load.ty))]
    # Blocks fill a cache before they read it. Hand-written threads wait for each other.
    paths = (path for stmt, path in walk(body) if isinstance(stmt, tirx.BufferStore))
    by_hand = not all(map(block_name, paths))
    return by_hand and any(key(load.source) in common for load in suspects)


def _binding_error(cause: str, advice: str, evidence: str = "") -> Finding:
    return Finding("thread-binding", cause, evidence, advice)


def _limit_error(cause: str, advice: str, evidence: str = "") -> Finding:
    return Finding("launch-limit", cause, evidence, advice)


def _name(store: BoundStore) -> str:
    """Name a store at the start of a sentence."""
    return f'Block "{store.block}"' if store.block else "A statement"


def _advice_if_immovable(store: BoundStore, module: Module) -> str | None:
    """Return advice if the store's block reads what it writes, as a scan does.

    TVM refuses to move such a block, so the usual advice of compute_at would fail.
    """
    nest = read_nest(module, "main")
    for block in nest.blocks:
        own = [name for name in block.writes if name in block.reads]
        if (
            block.name == store.block
            and own
            and all(axis.kind != "reduce" for axis in nest.axes(block))
        ):
            return (
                f"{_name(store)} reads {own[0]}, which it also writes, so TVM will not move it.\n"
                "For a running sum, put its loop inside the block, and start the block with "
                "T.reads of its inputs alone, and T.writes."
            )
    return None


def _check_placement(stores: list[BoundStore], module: Module) -> Iterator[Finding]:
    """Yield findings for stores that run on the host, repeat an axis or misuse on-chip memory."""
    first_users: dict[int, BoundStore] = {}
    for store in stores:
        if store.kernel is None:
            yield _binding_error(
                f"{_name(store)} is under no bound loop, so it would run on the host, "
                "which cannot reach the GPU's memory.",
                _advice_if_immovable(store, module)
                or "Move it into a kernel with compute_at or reverse_compute_at, "
                "or bind its own loops.",
            )
            continue
        for outer, inner in combinations(store.uses, 2):
            if outer.axis == inner.axis and 1 not in (outer.extent, inner.extent):
                yield _binding_error(
                    f"Loops {outer.loop} and {inner.loop} are both bound to {outer.axis}.",
                    "Bind each to its own axis, or fuse them first.",
                    f"{_name(store)} would only run where the two are equal.",
                )
        for identity, name, scope in store.on_chip:
            if scope.startswith("wmma"):
                yield _binding_error(
                    f"{_name(store)} uses single elements of {name}, which is made of fragments.",
                    "Tensorize each block that fills, loads, multiplies or stores a fragment.",
                    "A fragment belongs to a whole warp, and no thread can index it.",
                )
                break
            first_user = first_users.setdefault(identity, store)
            if first_user.kernel != store.kernel:
                yield _binding_error(
                    f"{name} is in {scope} memory, "
                    "which ends with its kernel, but two kernels use it.",
                    _advice_if_immovable(first_user, module)
                    or "Bring them into one kernel with compute_at, or keep the buffer global.",
                    f"{_name(first_user)} is in one, "
                    f"and {_name(store)[0].lower()}{_name(store)[1:]} in another.",
                )


def _check_extents(kernel: list[Binding], by_hand: bool) -> Iterator[Finding]:
    """Yield findings for one kernel's unknown axes, and its inconsistent or oversized extents."""
    first: dict[str, Binding] = {}
    for binding in kernel:
        other = first.setdefault(binding.axis, binding)
        limit = _MAX_EXTENTS.get(binding.axis)
        asker = "The kernel" if by_hand else f"Loop {binding.loop}"
        if binding.axis.startswith(("cluster", "preferredCluster")):
            yield Finding("unsupported", "Clusters of blocks need a Hopper GPU, and cannot be run.")
        elif limit is None:
            axes = ", ".join(_MAX_EXTENTS)
            advice = f"Bind {binding.loop} to one of {axes}."
            yield _binding_error(f"A GPU has no axis {binding.axis}.", advice)
        elif other.extent != binding.extent:
            is_warp = ("lane", WARP) in [(each.loop, each.extent) for each in (other, binding)]
            yield _binding_error(
                f"{binding.axis} is bound to loop {other.loop} ({other.extent}) and to loop "
                f"{binding.loop} ({binding.extent}), in one kernel.",
                f"Keep {binding.axis} for a warp's 32 lanes, and put the warps on threadIdx.y."
                if is_warp
                else "Split both loops by the same factor.",
                "A launch has one extent for each axis, so some work would be skipped or overrun.",
            )
        elif (binding.extent or 0) > limit:
            yield _limit_error(
                f"{asker} asks for {binding.extent:,} of {binding.axis}; the limit is {limit:,}.",
                "Spread the work over more blocks, or give each thread several elements."
                if by_hand
                else "Split it, and bind the parts to different axes or leave one as a loop.",
            )
    threads = [bound.extent or 1 for axis, bound in first.items() if axis.startswith("threadIdx")]
    if math.prod(threads) > MAX_THREADS >= max(threads, default=0):
        yield _limit_error(
            f"A block would have {' × '.join(map(str, threads))} = {math.prod(threads):,} threads; "
            f"the limit is {MAX_THREADS:,}.",
            "Use smaller tiles, or give each thread several elements.",
        )


def _reduction_alone(bindings: list[Binding]) -> Finding:
    """Return the finding for a kernel that is only a cross-thread reduction.

    TVM lowers such a kernel wrongly.
    """
    bound = next((binding for binding in bindings if binding.reduces), bindings[0])
    if bound.around:
        advice = f'Bind a loop around it too:  sch.bind({bound.around[0]}, "blockIdx.x")'
    else:
        advice = "Give it one, and bind that:  "
        advice += f'sch.bind(sch.add_unit_loop({bound.loop}), "blockIdx.x")'
    return _binding_error(
        f"Loop {bound.loop} is a reduction across {bound.axis}, with no bound loop around it.",
        advice,
        "TVM then leaves the threads' partial results on the host, where they cannot reach them.",
    )


def _check_static_and_dynamic(footprint: Footprint) -> Iterator[Finding]:
    """Yield a finding if static and dynamic shared memory together exceed 48 KB.

    A kernel can opt in to more (cuda.h, on cuFuncSetAttribute), but TVM does so only when the
    dynamic part alone is that large (its cuda_module.cc).
    """
    static = footprint.static
    dynamic = footprint.dynamic
    if max(static.bytes - 1, dynamic.bytes) < MAX_SHARED_BYTES < footprint.shared_bytes:
        yield _limit_error(
            f"Each block needs {footprint.shared_bytes:,} bytes of shared memory; static and "
            f"dynamic together, the limit is {MAX_SHARED_BYTES:,}.",
            'Use smaller tiles, or give them all the scope "shared.dyn".',
            f"{static}, and the dynamic part {dynamic.bytes:,}. TVM asks for a higher "
            "limit only when the dynamic part alone reaches this one.",
        )


def _is_scalar_variable(buffer: Node) -> bool:
    """Return whether a buffer is the one-element local that stands for a TIRx variable."""
    return bool(buffer.scope() == "local" and shape_of(buffer) == (1,))


def _calls(function: Function) -> Iterator[tuple[Statement, Op, list[Argument]]]:
    """Yield each call to a listed instruction, with its statement and its arguments."""
    spaces = dict.fromkeys(function.params, "global")
    for statement in statements_in(function.body):
        if isinstance(statement, Allocate):
            spaces[statement.memory] = statement.space
        elif isinstance(statement, Declare):
            spaces[statement.memory] = spaces[statement.pool]
        for call in expressions_in(statement):
            if isinstance(call, Op) and call.name in INSTRUCTIONS:
                yield statement, call, [_described(argument, spaces) for argument in call.args]


def _described(argument: Expr, spaces: Mapping[str, str]) -> Argument:
    """Return what is known about an argument before the kernel runs."""
    if isinstance(argument, Address):
        return Argument(argument.dtype, spaces[argument.place.memory])
    return Argument(argument.dtype, value=argument.value if isinstance(argument, Const) else None)
