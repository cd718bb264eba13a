"""Measures a program without running it: its statements, memory, flops and tile sizes.

These are upper bounds from the loops' extents. They decide whether a program is too large to check,
how much rounding error it may have, and at which sizes it is tested. None depends on the clock.
"""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from mlckit.ir import nodes
from mlckit.ir.kernels import terms_summed, with_launches, written_through_pointers
from mlckit.ir.nodes import (
    DIVISIONS,
    Dependencies,
    Node,
    Path,
    accumulates,
    allocated_in,
    calls_in,
    constant,
    evaluate,
    find,
    indices_in,
    key,
    keys,
    loops_in,
    op_name,
    thread_of,
    variables,
)
from mlckit.ir.program import Module, function_names, isolate
from mlckit.ir.signature import buffer_params, size_variables

_EXPANDED = (tirx.ForKind.UNROLLED, tirx.ForKind.VECTORIZED)
_LANES = 16  # a vector loop this long is about one instruction
ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)


_MAX_POINTS = 2**24  # iterations to enumerate; past this, every loop counts at its longest


_OPERATORS_WITH_SIZES = (
    *DIVISIONS,
    tirx.Mul,
    tirx.Min,
    tirx.Max,
    tirx.LT,
    tirx.LE,
    tirx.GT,
    tirx.GE,
    tirx.EQ,
    tirx.NE,
)


@dataclass(frozen=True)
class Cost:
    """The size of a function, by each measure that a limit or a tolerance uses."""

    statements: int  # executed, at most, with a `while` counted as one iteration
    steps: int  # the most that one GPU thread executes
    elements: int  # in all buffers
    largest_buffer: str
    copies: int  # of statements, after unrolling and vectorizing
    widest_loop: str  # the one that adds the most copies
    reduction_length: int  # how many rounding errors can accumulate in one element
    arithmetic: tuple[str, ...]  # the dtypes that it calculates in
    threads: tuple[str, ...]  # the GPU axes that it binds


def read_cost(module: Module) -> Cost:
    """Measure `main`. A symbolic or data-dependent extent counts as 1."""
    func = with_launches(module)["main"]
    statements = list(nodes.walk(nodes.launches_as_loops(func.body)))
    extents = _max_iterations(statements)
    buffers = buffer_params(func) + allocated_in(func.body)
    sizes = [(_size(buffer), str(buffer.name)) for buffer in buffers]

    executed = 0
    steps = 0
    copies = 0
    length = 0
    widest = (0, "")
    copies_of: dict[int, int] = {}  # of a buffer that is allocated in a loop, or by each thread
    for stmt, path in statements:
        if isinstance(stmt, tirx.AllocBuffer):
            iterations = _iterations_around(stmt, path, extents)
            is_shared = "shared" in stmt.buffer.scope()
            apart = (
                n for axis, n in iterations.items() if not (is_shared and "threadIdx" in str(axis))
            )
            copies_of[key(stmt.buffer)] = max(1, math.prod(apart))
        if not isinstance(stmt, tirx.BufferStore | tirx.Evaluate):
            continue
        iterations = _iterations_around(stmt, path, extents)
        runs = math.prod(iterations.values())
        own = math.prod(count for axis, count in iterations.items() if isinstance(axis, int))
        steps += own
        executed += runs
        expansions = _expansions(loops_in(path), extents)
        copies += math.prod(count for count, _ in expansions)
        widest = max([widest, *expansions])
        # Estimate how many terms the statement adds into each element that it updates.
        updated = written_through_pointers(stmt)
        if isinstance(stmt, tirx.BufferStore) and accumulates(stmt):
            updated.append(stmt.buffer)
        length += sum(max(1, runs // _size(b) // copies_of.get(key(b), 1)) for b in updated)
        length += own * sum(map(terms_summed, calls_in(stmt)))

    bound = {thread[1] for stmt, _ in statements if (thread := thread_of(stmt))}
    calls = [c for c in calls_in(func.body) if op_name(c) != "type_annotation"]
    dtypes = [str(op.ty) for op in (*find(func.body, *ARITHMETIC), *calls)]
    dtypes += [str(buffer.dtype) for buffer in buffers if buffer.scope() == "wmma.accumulator"]
    return Cost(
        statements=executed,
        steps=steps,
        elements=sum(size for size, _ in sizes),
        largest_buffer=max(sizes, default=(0, ""))[1],
        copies=copies,
        widest_loop=widest[1],
        reduction_length=max(1, length),
        arithmetic=tuple(sorted({name.split("x")[0] for name in dtypes if name.isalnum()})),
        threads=tuple(sorted(bound)),
    )


def _iterations_around(stmt: Node, path: Path, extents: dict[int, int]) -> dict[str | int, int]:
    """Return the iteration count of each loop or GPU axis that repeats a statement."""
    repeating = (loop for loop in loops_in(path) if not _is_init_of(loop, stmt, path))
    return {_axis_of(loop): extents[key(loop)] for loop in repeating}


def _axis_of(loop: Node) -> str | int:
    """Return a key for a loop.

    Loops bound to one GPU axis are the same threads, and share a key.
    """
    thread = thread_of(loop)
    return thread[1] if thread and not thread[1].startswith("vthread") else key(loop)


def _size(buffer: Node) -> int:
    return math.prod(max(1, constant(size) or 1) for size in buffer.shape)


def _max_iterations(statements: list[tuple[Node, Path]]) -> dict[int, int]:
    """Return an upper bound on each loop's iterations, by key, or 1 if it is not known."""
    analyzer = tvm.sym.Analyzer()
    extents = {}
    known = set[int]()
    for loop in (stmt for stmt, _ in statements if isinstance(stmt, tirx.For)):
        most = constant(loop.extent)
        if most is None:
            bounded = variables(loop.extent) <= known  # not by data, nor by a symbolic size
            most = int(analyzer.const_int_bound(loop.extent).max_value) if bounded else 1
        if variables([loop.min, loop.extent]) <= known:
            known.add(key(loop.loop_var))
        step = 1 if loop.step is None else constant(loop.step) or 1
        extents[key(loop)] = max(0, -(-most // step))
        if not analyzer.const_int_bound_is_bound(loop.loop_var):
            analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent))
    return extents


def _is_init_of(loop: Node, stmt: Node, path: Path) -> bool:
    """Return whether `stmt` is an init, which runs only in this loop's first iteration."""
    for realize, inner in zip(path, (*path[1:], stmt), strict=True):
        if isinstance(realize, s_tir.SBlockRealize) and inner.same_as(realize.block.init):
            axes = zip(realize.block.iter_vars, realize.iter_values, strict=True)
            reduced = [value for axis, value in axes if axis.iter_type == tirx.IterVar.CommReduce]
            return any(var.same_as(loop.loop_var) for var in find(reduced, tirx.Var))
    return False


def _expansions(loops: list[Node], extents: dict[int, int]) -> list[tuple[int, str]]:
    """Return the copies and the name of each loop that the compiler unrolls or vectorizes."""
    steps = (loop.annotations.get("pragma_auto_unroll_max_step") for loop in loops)
    limits = [step if isinstance(step, int | tirx.IntImm) else 0 for step in steps]
    expansions = []
    inner = 1
    for depth, loop in reversed(list(enumerate(loops))):
        count = extents[key(loop)]
        inner *= count
        if loop.kind == tirx.ForKind.VECTORIZED:
            count = -(-count // _LANES)
        if loop.kind in _EXPANDED or inner <= max(map(int, limits[: depth + 1])):
            expansions.append((count, str(loop.loop_var.name)))
    return expansions


def count_flops(module: Module) -> int:
    """Count the floating-point operations of `main`, allowing for triangular loops and guards."""
    body = nodes.launches_as_loops(with_launches(module)["main"].body)
    statements = list(nodes.walk(body))
    depends = Dependencies(body)
    extents = _max_iterations(statements)
    total = 0.0
    for stmt, path in statements:
        if isinstance(stmt, tirx.BufferStore):
            each = sum("float" in str(op.ty) for op in find(stmt.value, *ARITHMETIC))
            most = each * math.prod(_iterations_around(stmt, path, extents).values())
            if most:
                total += most * _share_that_runs((*path, stmt), extents, depends)
    return round(total)


def _guards_of(path: Path) -> list[Node]:
    """Return the conditions that must hold for the last statement of `path` to run."""
    found = []
    for outer, inner in pairwise(path):
        if isinstance(outer, tirx.For) and constant(outer.extent) is None:
            found.append(outer.loop_var < outer.min + outer.extent)
        elif isinstance(outer, s_tir.SBlockRealize):
            found.append(outer.predicate)
        elif isinstance(outer, tirx.IfThenElse):
            taken = inner.same_as(outer.then_case)
            found.append(outer.condition if taken else tirx.Not(outer.condition))
    return found


def _share_that_runs(path: Path, extents: dict[int, int], depends: Dependencies) -> float:
    """Return the fraction of its loops' full iteration space in which a statement runs."""
    conditions = _guards_of(path)
    needed = depends.of(conditions)
    loops = [loop for loop in loops_in(path) if key(loop.loop_var) in needed]
    counts = [extents[key(loop)] for loop in loops]
    if math.prod(counts) > _MAX_POINTS:
        return 1
    iterations = dict(zip(map(key, loops), np.indices(counts, np.int32, sparse=True), strict=True))
    values: dict[int, Any] = {}
    for stmt in path:
        with suppress(KeyError):  # it depends on the data
            if key(stmt) in iterations:
                step = 1 if stmt.step is None else evaluate(stmt.step, values)
                values[key(stmt.loop_var)] = (
                    evaluate(stmt.min, values) + iterations[key(stmt)] * step
                )
            values |= {key(var): evaluate(value, values) for var, value in nodes.definitions(stmt)}
    runs = np.array(True)
    for condition in conditions:
        with suppress(KeyError):
            runs = runs & np.asarray(evaluate(condition, values), bool)
    return float(runs.mean())


def tile_sizes(module: Module, symbolic_only: bool) -> list[int]:
    """Return the lengths of a program's tiles, thread blocks and scratch buffers, sorted.

    A program's behaviour can change at these sizes, so a check tries inputs around them.
    `symbolic_only` keeps only the lengths along axes of symbolic size.
    """
    funcs = (with_launches(isolate(module, name))["main"] for name in function_names(module))
    return sorted({n for func in funcs for n in _tile_sizes_in(func, symbolic_only) if n > 1})


def _tile_sizes_in(func: Node, symbolic_only: bool) -> set[int]:
    body = nodes.launches_as_loops(func.body)
    symbols = keys(size_variables(func))
    extents = {key(loop.loop_var): constant(loop.extent) or 1 for loop in find(body, tirx.For)}
    definitions = _definitions(body)

    found: set[int] = set()
    for root, length in [*indices_in(body), *((each, None) for each in _conditions(body))]:
        parts = [root]
        used = set[int]()
        while new := variables(parts) - used:
            used |= new
            parts += [value for var in new for value in definitions[var]]
        if symbolic_only and not symbols & (used | variables([length])):
            continue
        loops = [extents[var] for var in used & extents.keys()]
        numbers = [side for op in find(parts, *_OPERATORS_WITH_SIZES) for side in (op.a, op.b)]
        found |= {constant(number) or 0 for number in (*numbers, *parts, length)}
        found |= {2 ** min(constant(op.b) or 0, 30) for op in find(parts, tirx.LShift, tirx.RShift)}
        found.add(math.prod(loops))
    return found


def _definitions(body: Node) -> dict[int, list[Node]]:
    """Return the expressions from which each loop, axis and integer variable gets its values."""
    found = defaultdict[int, list[Node]](list)
    for stmt, _ in nodes.walk(body):
        for var, value in nodes.definitions(stmt):
            found[key(var)].append(value)
        if isinstance(stmt, tirx.For):
            found[key(stmt.loop_var)] += stmt.min, stmt.extent, stmt.step
        elif isinstance(stmt, tirx.BufferStore) and "int" in str(stmt.buffer.dtype):
            found[key(stmt.buffer)].append(stmt.value)
    return found


def _conditions(body: Node) -> list[Node]:
    """Return the condition of every branch, `while`, select and block predicate."""
    found = [each.condition for each in find(body, tirx.IfThenElse, tirx.While, tirx.Select)]
    found += [realize.predicate for realize in find(body, s_tir.SBlockRealize)]
    return found + [call.args[0] for call in calls_in(body, "if_then_else")]


def violates_assumptions(sized: Module) -> bool:
    """Return whether a function with fixed sizes has an assert or assume that is false."""
    body = sized["main"].body
    claims = [stmt.condition for stmt in find(body, tirx.AssertStmt)]
    claims += [call.args[0] for call in calls_in(body, "assume")]
    return any(constant(tvm.sym.Analyzer().simplify(claim)) == 0 for claim in claims)
