"""Finds the numbers along an axis at which a program's behaviour can change."""

import math

import tvm
from tvm import s_tir, tirx

from mlckit.ir import nodes
from mlckit.ir.by_hand import with_launches
from mlckit.ir.nodes import DIVISIONS, Node, constant, find, key, loads, op_name, variables
from mlckit.ir.program import Module, function_names, isolate
from mlckit.ir.signature import size_variables

_SIZING = (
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


def tile_sizes(module: Module, symbolic_only: bool) -> list[int]:
    """The lengths of the tiles, blocks and scratch buffers along any axis, or the symbolic ones."""
    found: set[int] = set()
    for name in function_names(module):
        found |= _in_function(with_launches(isolate(module, name))["main"], symbolic_only)
    return sorted(size for size in found if size > 1)


def _in_function(func: Node, symbolic_only: bool) -> set[int]:
    body = nodes.launches_as_loops(func.body)
    symbols = set(map(key, size_variables(func)))
    extents = {key(loop.loop_var): constant(loop.extent) or 1 for loop in find(body, tirx.For)}
    definitions = _definitions(body)

    # Each index with the length of its axis, and each condition.
    roots: list[tuple[Node, Node]] = [(each, None) for each in _conditions(body)]
    for load in loads(body):
        roots += zip(load.indices, load.source.shape, strict=True)
    for store in find(body, tirx.BufferStore):
        roots += zip(store.indices, store.buffer.shape, strict=True)

    found: set[int] = set()
    for root, length in roots:
        parts, used = [root], set[int]()
        while new := variables(parts) - used:
            used |= new
            parts += [value for var in new for value in definitions.get(var, ())]
        if symbolic_only and not symbols & (used | variables([length])):
            continue
        loops = [extents[var] for var in used & extents.keys()]
        numbers = [side for op in find(parts, *_SIZING) for side in (op.a, op.b)]
        found |= {constant(number) or 0 for number in (*numbers, *parts, length)}
        found |= {2 ** min(constant(op.b) or 0, 30) for op in find(parts, tirx.LShift, tirx.RShift)}
        found.add(math.prod(loops))
    return found


def _definitions(body: Node) -> dict[int, list[Node]]:
    """The expressions from which each loop, axis and integer variable takes its values."""
    found: dict[int, list[Node]] = {}
    for stmt, _ in nodes.walk(body):
        pairs = nodes.definitions(stmt)
        if isinstance(stmt, tirx.For):
            pairs = [(stmt.loop_var, part) for part in (stmt.min, stmt.extent, stmt.step)]
        elif isinstance(stmt, tirx.BufferStore) and "int" in str(stmt.buffer.dtype):
            pairs = [(stmt.buffer, stmt.value)]
        for var, value in pairs:
            found.setdefault(key(var), []).append(value)
    return found


def _conditions(body: Node) -> list[Node]:
    found = [each.condition for each in find(body, tirx.IfThenElse, tirx.While, tirx.Select)]
    found += [realize.predicate for realize in find(body, s_tir.SBlockRealize)]
    calls = find(body, tvm.ir.Call)
    return found + [call.args[0] for call in calls if op_name(call) == "if_then_else"]


def violates_assumptions(sized: Module) -> bool:
    """Whether a function whose sizes are fixed asserts, or assumes, that they are otherwise."""
    body = sized["main"].body
    claims = [stmt.condition for stmt in find(body, tirx.AssertStmt)]
    claims += [call.args[0] for call in find(body, tvm.ir.Call) if op_name(call) == "assume"]
    return any(constant(tvm.sym.Analyzer().simplify(claim)) == 0 for claim in claims)
