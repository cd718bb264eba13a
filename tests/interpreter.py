"""A slow, plain interpreter: an opinion on memory faults that shares no code with the sanitizer."""

import operator
from itertools import combinations

import tvm
from tvm import s_tir, tirx

OPERATORS = {
    **{tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul},
    **{tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod, tirx.Min: min, tirx.Max: max},
    **{tirx.LT: operator.lt, tirx.LE: operator.le, tirx.GT: operator.gt, tirx.GE: operator.ge},
    **{tirx.EQ: operator.eq, tirx.NE: operator.ne, tirx.And: operator.and_, tirx.Or: operator.or_},
}


def memory_faults(module):
    """The kinds of fault in a function whose last parameter is its only output."""
    for lower in (
        s_tir.transform.LowerInitBlock,
        s_tir.transform.PlanAndUpdateBufferAllocationLocation,
    ):
        module = lower()(module)
    inputs = list(module["main"].params)[:-1]
    inputs, faults, scope = set(map(hash, inputs)), set(), {}
    written, log = set(), []

    def touch(buffer, indices, is_write):
        index = tuple(map(value, indices))
        if not all(0 <= i < n.value for i, n in zip(index, buffer.shape, strict=True)):
            faults.add("out-of-bounds")
        place = (scope.get(hash(buffer), hash(buffer)), index)
        if is_write:
            written.add(place)
        elif hash(buffer) not in inputs and place not in written:
            faults.add("uninitialized-read")
        log.append((place, is_write))

    def value(expr):
        if isinstance(expr, tirx.Var):
            return scope[hash(expr)]
        if isinstance(expr, tvm.ir.TensorLoad):
            touch(expr.source, expr.indices, False)
            return 1.0
        if isinstance(expr, tvm.ir.Call):  # if_then_else
            return value(expr.args[1 if value(expr.args[0]) else 2])
        if type(expr) in OPERATORS:
            return OPERATORS[type(expr)](value(expr.a), value(expr.b))
        return value(expr.value) if isinstance(expr, tirx.Cast) else expr.value

    def run(stmt):
        if isinstance(stmt, tirx.SeqStmt):
            for part in stmt.seq:
                run(part)
        elif isinstance(stmt, tirx.IfThenElse):
            if value(stmt.condition):
                run(stmt.then_case)
        elif isinstance(stmt, tirx.BufferStore):
            value(stmt.value)
            touch(stmt.buffer, stmt.indices, True)
        elif isinstance(stmt, tirx.For):
            turns = []
            for turn in range(value(stmt.min), value(stmt.min) + value(stmt.extent)):
                scope[hash(stmt.loop_var)], start = turn, len(log)
                run(stmt.body)
                turns.append(set(log[start:]))
            if stmt.kind in (tirx.ForKind.PARALLEL, tirx.ForKind.VECTORIZED):
                for first, second in combinations(turns, 2):
                    if any((p, True) in second or (w and (p, False) in second) for p, w in first):
                        faults.add("race")
        elif value(stmt.predicate):
            for axis, binding in zip(stmt.block.iter_vars, stmt.iter_values, strict=True):
                scope[hash(axis.var)] = value(binding)
                if not 0 <= value(axis.var) - value(axis.dom.min) < value(axis.dom.extent):
                    faults.add("axis-extent")
            scope.update({hash(buffer): object() for buffer in stmt.block.alloc_buffers})
            run(stmt.block.body)

    run(module["main"].body)
    return faults
