"""Finds the numbers at which a program's behaviour can change, as its symbolic sizes grow."""

import math

import tvm
from tvm import s_tir, tirx

from mlckit.ir import nodes
from mlckit.ir.by_hand import with_launches
from mlckit.ir.nodes import DIVISIONS, Node, constant, find, loops_in, op_name
from mlckit.ir.program import Module, function_names, isolate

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


def tile_sizes(module: Module) -> list[int]:
    """The lengths of the tiles, blocks and scratch buffers of each function, in rising order."""
    found: set[int] = set()
    for name in function_names(module):
        found |= _in_function(with_launches(isolate(module, name))["main"])
    return sorted(size for size in found if size > 1)


def _in_function(func: Node) -> set[int]:
    body = nodes.launches_as_loops(func.body)
    scratch = [buffer for block in find(body, s_tir.SBlock) for buffer in block.alloc_buffers]
    scratch += [allocation.buffer for allocation in find(body, tirx.AllocBuffer)]
    numbers = [size for buffer in scratch for size in buffer.shape]
    for op in find(body, *_SIZING):
        numbers += [op.a, op.b]
    numbers += [loop.step for loop in find(body, tirx.For)]
    found = {constant(number) or 0 for number in numbers}
    found |= {2 ** min(constant(op.b) or 0, 30) for op in find(body, tirx.LShift, tirx.RShift)}

    # A loop as long as a fixed axis is no tile. The others are, alone and multiplied together.
    axes = {constant(size) for p in func.params if tirx.is_buffer_var(p) for size in p.shape}
    for stmt, path in nodes.walk(body):
        if isinstance(stmt, tirx.BufferStore | tirx.Evaluate):
            extents = [constant(loop.extent) or 1 for loop in loops_in(path)]
            extents = [extent for extent in extents if extent not in axes]
            found |= {*extents, math.prod(extents)}
    return found


def violates_assumptions(sized: Module) -> bool:
    """Whether a function whose sizes are fixed asserts, or assumes, that they are otherwise."""
    body = sized["main"].body
    claims = [stmt.condition for stmt in find(body, tirx.AssertStmt)]
    claims += [call.args[0] for call in find(body, tvm.ir.Call) if op_name(call) == "assume"]
    return any(constant(tvm.sym.Analyzer().simplify(claim)) == 0 for claim in claims)
