"""The instructions in each statement of a kernel, without its dead code.

A statement is live if it stores to global memory, decides a branch, or sets something that a live
statement reads. The rest cannot change the result, so it must not count towards a requirement.
"""

from collections import Counter
from collections.abc import Iterator

from mlckit.records import kernels as k
from mlckit.simulator.intrinsics import INTRINSICS

_NOT_ARITHMETIC = ("Cast", "reinterpret", "Broadcast", "Lane", "Vector", "Select", "if_then_else")
_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_WARP_STEPS = 5  # of a reduction over 32 lanes


def live_instructions(function: k.Function) -> dict[int, Counter[str]]:
    """By the id of each live statement, how often it has each instruction."""
    statements = list(_statements(function.body))
    floats: set[str] = set()
    for statement in statements:
        if isinstance(statement, k.Let) and _is_float(statement.value, floats):
            floats.add(statement.var.name)
    return {
        id(statement): sum((_instructions(node, floats) for node in _nodes(statement)), Counter())
        for statement in _live(statements, set(function.params))
    }


def _live(statements: list[k.Statement], needed: set[str]) -> list[k.Statement]:
    live: list[k.Statement] = []
    while True:
        found = [
            s for s in statements if isinstance(s, k.If | k.For | k.While) or _sets(s) & needed
        ]
        if len(found) == len(live):
            return live
        live = found
        for node in (node for statement in live for node in _nodes(statement)):
            if isinstance(node, k.Var):
                needed.add(node.name)
            elif isinstance(node, k.Place):
                needed.add(node.memory)


def _sets(statement: k.Statement) -> set[str]:
    """The variables and the buffers that a statement changes."""
    names = set()
    if isinstance(statement, k.Let):
        names.add(statement.var.name)
    elif isinstance(statement, k.Store):
        names.add(statement.place.memory)
    for node in _nodes(statement):
        if isinstance(node, k.Op):
            pointers = [arg.place.memory for arg in node.args if isinstance(arg, k.Address)]
            names.update(pointers[-1:] if node.name == "tvm_store_matrix_sync" else pointers[:1])
    return names


def _instructions(node: k.Expr, floats: set[str]) -> Counter[str]:
    found = Counter[str]()
    if not isinstance(node, k.Op):
        return found
    if node.name in INTRINSICS:
        found[node.name] = 1
        if node.name == "cuda.warp_reduce":
            width = node.args[-1]
            steps = int(width.value).bit_length() - 1 if isinstance(width, k.Const) else _WARP_STEPS
            found.update(shuffle=steps, arithmetic=steps)
        elif node.name == "cuda.cta_reduce":
            found.update(shuffle=2 * _WARP_STEPS, arithmetic=2 * _WARP_STEPS)
        elif node.name.startswith(("tvm_warp_shuffle", "cuda.__shfl")):
            found["shuffle"] = 1
        elif node.name.startswith("cuda.atomic"):
            found.update(atomic=1, arithmetic=1)
        elif node.name == "tvm_mma_sync":
            found["arithmetic"] = 1
    elif node.name not in _NOT_ARITHMETIC:
        typed = node.args[0] if node.name in _COMPARISONS else node
        # Integer arithmetic is mostly on indices. A product of two loads is not.
        of_loads = node.name == "Mul" and all(map(_has_load, node.args))
        if of_loads or _is_float(typed, floats):
            found["arithmetic"] = node.lanes
            if node.name in ("Mul", "fma") and not any(map(_is_constant, node.args[:2])):
                found["multiply"] = node.lanes
    return found


def _is_float(expr: k.Expr, floats: set[str]) -> bool:
    if isinstance(expr, k.Var):
        return expr.name in floats
    return not isinstance(expr, k.Address) and "float" in expr.dtype


def _is_constant(expr: k.Expr) -> bool:
    return not any(isinstance(node, k.Var | k.Place) for node in _subexpressions(expr))


def _has_load(expr: k.Expr) -> bool:
    return any(isinstance(node, k.Place) for node in _subexpressions(expr))


def _statements(body: k.Body) -> Iterator[k.Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, k.If):
            yield from _statements(statement.then + statement.otherwise)
        elif isinstance(statement, k.For | k.While):
            yield from _statements(statement.body)


def _nodes(statement: k.Statement) -> Iterator[k.Expr]:
    """Every expression that a statement evaluates itself, without those of its body."""
    roots: tuple[k.Expr, ...] = ()
    match statement:
        case k.Store():
            roots = statement.place.start, statement.value
        case k.Let():
            roots = (statement.value,)
        case k.Do():
            roots = (statement.call,)
        case k.If() | k.While():
            roots = (statement.test,)
        case k.For():
            roots = statement.start, statement.extent, statement.step
    for root in roots:
        yield from _subexpressions(root)


def _subexpressions(expr: k.Expr) -> Iterator[k.Expr]:
    yield expr
    if isinstance(expr, k.Op):
        for arg in expr.args:
            yield from _subexpressions(arg)
    elif isinstance(expr, k.Address):
        yield from _subexpressions(expr.place)
    elif isinstance(expr, k.Place):
        yield from _subexpressions(expr.start)
