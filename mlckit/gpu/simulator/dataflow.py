"""Traces which values in a kernel depend on which, and counts each statement's instructions.

One dependence graph answers three questions: which code is dead, which branches and addresses
depend on the data, and which stores update their own buffer.

In an instruction count, "flops" are for each thread that runs the statement, "tensor_flops" for
each warp, and "block_flops" for each block.
"""

from collections import Counter, defaultdict

from mlckit.gpu.instruction_set import SHUFFLES
from mlckit.gpu.records import (
    EXITS,
    WARP,
    Allocate,
    Body,
    Const,
    Expr,
    Function,
    Let,
    Op,
    Place,
    Statement,
    Store,
    While,
    bodies_of,
    buffers_read,
    expressions_in,
    names_read,
    names_written,
    operands_of,
    roots_of,
    statements_in,
)
from mlckit.gpu.simulator.intrinsics import INTRINSICS
from mlckit.ir.kernels import ATOMICS

_NOT_ARITHMETIC = ("Cast", "reinterpret", "Broadcast", "Lane", "Vector", "Select", "if_then_else")
_COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_NOT_FLOPS = (*_COMPARISONS, "cuda.half2float", "likely")
_WARP_STEPS = 5  # of a reduction over 32 lanes
_FLOPS_OF_A_TILE = 2 * 16 * 16 * 16  # whichever shape a tensor core's product has


class DataFlow:
    """The dependence graph of one kernel. It ignores indices and the order of statements."""

    def __init__(self, function: Function) -> None:
        self._params = function.params
        self._statements = list(statements_in(function.body))
        # For each variable or buffer, the names that its value is directly computed from.
        self._inputs = defaultdict[str, set[str]](set)
        # For each statement's id, the names that directly decide whether the statement runs.
        self._guards: dict[int, set[str]] = {}
        self._data: set[str] = set()  # the buffers that are read, other than local ones
        self._locals = {
            s.memory for s in self._statements if isinstance(s, Allocate) and s.space == "local"
        }
        self._visit(function.body, set())

    def is_guarded_by_data(self, statement: Statement) -> bool:
        """Return whether the kernel's data decides which threads run a statement."""
        return bool(self._sources(self._guards[id(statement)]) & self._data)

    def is_indexed_by_data(self, statement: Statement) -> bool:
        """Return whether the kernel's data decides an address in a statement."""
        starts = [node.start for node in expressions_in(statement) if isinstance(node, Place)]
        if isinstance(statement, Store):
            starts.append(statement.place.start)
        return bool(self._sources(names_read(*starts)) & self._data)

    def is_update(self, statement: Statement) -> bool:
        """Return whether a statement stores a value that was computed from the same buffer."""
        if not isinstance(statement, Store):
            return False
        sources = names_read(statement.value)
        for earlier in reversed(self._statements):  # values only, without guards and indices
            if isinstance(earlier, Let | Store) and names_written(earlier) & sources:
                sources |= names_read(earlier.value)
        return statement.place.memory in sources

    def live_instructions(self) -> dict[int, Counter[str]]:
        """Count the instructions in each live statement. The keys are the statements' ids.

        A statement is live if it is a branch or a loop, or if it writes something that a branch,
        a loop or a global buffer depends on. Dead code must not count towards a grade or a profile.
        """
        tests = [root for s in self._statements if bodies_of(s) for root in roots_of(s)]
        needed = self._sources({*self._params, *names_read(*tests)})
        live = [s for s in self._statements if bodies_of(s) or names_written(s) & needed]
        counts = {id(statement): _count(*roots_of(statement)) for statement in live}
        for loop in live:
            # A while loop's test runs again after each iteration, as often as its first statement.
            if isinstance(loop, While) and loop.body and (again := counts[id(loop)]["flops"]):
                counts.setdefault(id(loop.body[0]), Counter())["flops"] += again
        return counts

    def _visit(self, body: Body, guards: set[str]) -> None:
        """Add a body's edges to the graph. `guards` are the names that decide whether it runs."""
        for statement in body:
            self._guards[id(statement)] = guards
            read = names_read(*roots_of(statement))
            self._data |= buffers_read(*roots_of(statement)) - self._locals
            for name in names_written(statement):
                # A buffer keeps its old value when a store is skipped, so guards are inputs too.
                self._inputs[name] |= read | guards if isinstance(statement, Store) else read
            self._visit(statement.children, guards | read)
            for inner in statements_in((statement,)):
                if inner.calls & EXITS:  # an early exit also guards everything after it
                    guards = guards | self._guards[id(inner)]

    def _sources(self, names: set[str]) -> set[str]:
        """Return these names and every name that they depend on, directly or indirectly."""
        found: set[str] = set()
        while names:
            found |= names
            names = {source for name in names for source in self._inputs[name]} - found
        return found


def _count(*exprs: Expr) -> Counter[str]:
    """Count the instructions that one thread needs to evaluate some expressions."""
    total = Counter[str]()
    for expr in exprs:
        operands = list(map(_count, operands_of(expr)))
        total += sum(operands, Counter())
        if not isinstance(expr, Op):
            continue
        total += _count_intrinsic(expr) if expr.name in INTRINSICS else _count_operator(expr)
        if expr.name == "if_then_else":  # a thread evaluates one side, so count the longer
            total["flops"] -= min(side["flops"] for side in operands[1:])
    return +total


def _count_intrinsic(call: Op) -> Counter[str]:
    """Count an intrinsic under its own name, and under the kinds of work that it does."""
    found = Counter({call.name: 1})
    on_floats = "float" in call.dtype
    match call:
        case Op("cuda.warp_reduce", (*_, Const(width))):
            steps = int(width).bit_length() - 1
            found.update(shuffle=steps, arithmetic=steps)
            if on_floats:
                found["flops"] = steps
        case Op("cuda.cta_reduce"):
            found.update(shuffle=2 * _WARP_STEPS, arithmetic=2 * _WARP_STEPS)
            if on_floats:  # every warp reduces its lanes, and then the first reduces their results
                found.update(flops=_WARP_STEPS, block_flops=_WARP_STEPS * WARP)
        case Op(name) if name in SHUFFLES:
            found["shuffle"] = 1
        case Op(name) if name in ATOMICS:
            found.update(atomic=1, arithmetic=1)
            if on_floats:
                found["flops"] = call.lanes
        case Op("tvm_mma_sync", (result, *_)):
            found["arithmetic"] = 1
            if "float" in result.dtype:
                found["tensor_flops"] = _FLOPS_OF_A_TILE
        case Op("ptx.mma", (*_, Const(depth))):
            found.update(arithmetic=1, tensor_flops=2 * 16 * 8 * int(depth))
    return found


def _count_operator(node: Op) -> Counter[str]:
    """Count the arithmetic of one operator, without its operands."""
    found = Counter[str]()
    if node.name in _NOT_ARITHMETIC:
        return found
    on_floats = "float" in (node.args[0] if node.name in _COMPARISONS else node).dtype
    # Integer arithmetic is mostly on indices. A product of two loads is not.
    of_loads = node.name == "Mul" and all(map(buffers_read, node.args))
    if of_loads or on_floats:
        found["arithmetic"] = node.lanes
        if node.name == "Mul" and all(map(names_read, node.args)):
            found["multiply"] = node.lanes
    if on_floats and node.name not in _NOT_FLOPS:
        found["flops"] = node.lanes
    return found
