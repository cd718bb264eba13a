"""Finds what a program does with its inputs, which decides the values that it can be tested on.

An integer that is used as an index must be drawn in range, and a divisor must not be 0. A program
that takes a maximum needs inputs in which each element can win. All of this comes from tracing data
flow back to the parameters.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from mlckit.ir import nodes
from mlckit.ir.cost import read_cost, tile_sizes
from mlckit.ir.kernels import ATOMICS, written_through_pointers
from mlckit.ir.nodes import (
    DIVISIONS,
    Node,
    buffers_in,
    calls_in,
    find,
    indices_in,
    is_among,
    key,
    loads,
    op_name,
    operands,
)
from mlckit.ir.program import Module, callee_of, function_bodies, is_model, isolate, outside_calls
from mlckit.ir.signature import SMALLEST_SAMPLE, buffer_params, parameters

_SHIFTS = (tirx.LShift, tirx.RShift)
_BITWISE = (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor, tirx.BitwiseNot)
_LONG_SUM = 4096  # terms
_LONG_RUN = 10**7  # statements
_EXPONENTIALS = ("exp", "exp2", "exp10", "sinh", "cosh")


Range = tuple[int, int]  # both ends included

_MAX_INDEX = 2**24


@dataclass(frozen=True)
class Use:
    """How a program uses one integer input."""

    index_range: Range | None = None  # if it is an index, the values that stay in bounds
    steers: bool = False  # it is a divisor, a shift, a power or the length of a loop
    as_bits: bool = False  # it is shifted, masked or divided as it stands
    multiplied: bool = False
    as_float: bool = False


@dataclass(frozen=True)
class Uses:
    """How a program uses its inputs, with a `Use` for each parameter."""

    inputs: tuple[Use, ...]
    takes_exp: bool  # or another function that grows as fast
    selects: bool  # it picks among its data, so that most elements leave no trace in the result
    tile_sizes: tuple[int, ...]  # if it selects
    extremes: tuple[str, ...]  # "max" and "min", if it takes those of its data

    @property
    def steering(self) -> list[int]:
        """The positions of the inputs that are indices, divisors or lengths."""
        return [n for n, use in enumerate(self.inputs) if use.steers or use.index_range]


def read_uses(module: Module, sizes: dict[int, int]) -> Uses:
    """Analyse a function or a legalized model. `sizes` has the symbolic sizes' values, by key."""
    bodies = function_bodies(module)
    takes_exp = bool(calls_in(bodies, *_EXPONENTIALS))
    selects = any(map(_selects, bodies))
    tiles = tuple(tile_sizes(module, symbolic_only=False)) if selects else ()
    kinds = {"max": tirx.Max, "min": tirx.Min}
    extremes = tuple(name for name, kind in kinds.items() if loads(find(bodies, kind)))
    inputs = [Use()] * len(module["main"].params)
    if any("int" in param.dtype for param in parameters(module)):
        inputs = _in_model(module) if is_model(module) else _in_function(module, sizes)
    return Uses(tuple(inputs), takes_exp, selects, tiles, extremes)


def can_hide_unread_inputs(module: Module) -> bool:
    """Return whether a function could skip some inputs and still pass on random data.

    If so, the sanitizer records which elements are read. That slows it, so a long run does without
    when a missing term would show in its sums.
    """
    cost = read_cost(module)
    is_coarse = cost.reduction_length > _LONG_SUM or "float16" in " ".join(cost.arithmetic)
    return cost.statements < _LONG_RUN or is_coarse or _selects(module["main"].body)


def has_data_dependent_accesses(module: Module) -> bool:
    """Return whether the input values can change which elements are accessed, or a divisor.

    If not, one safe call proves that every call with the same sizes is safe.
    """
    func = module["main"]
    body = func.body
    if len(module.functions) > 1:
        return True
    steering = [access.indices for access in find(body, tvm.ir.TensorLoad, tirx.BufferStore)]
    steering += [division.b for division in _on_integers(body, *DIVISIONS)]
    steering += [stmt.condition for stmt in find(body, tirx.IfThenElse, tirx.While)]
    steering += [[loop.min, loop.extent, loop.step] for loop in find(body, tirx.For)]
    for realize in find(body, s_tir.SBlockRealize):
        regions = [view.source.region for view in realize.block.match_buffers]
        steering += [realize.predicate, realize.iter_values, *regions]
    steering += [test for test, *sides in _choices(body) if _does_more(sides, than=test)]
    steering += map(_addressing, calls_in(body))

    assignments = list(_assignments(body))
    # A store to a view is also a store to the buffer under it.
    for stmt, _ in nodes.walk(body):
        for view, source in nodes.views(stmt):
            assignments += [(buffer, view) for buffer in buffers_in(source)]
    sources = data_flow(func, assignments)(steering)
    params = parameters(module)
    return any(not params[n].scalar or "float" in params[n].dtype for n in sources)


def _choices(body: Node) -> list[list[Node]]:
    """Return each expression that may skip an operand, as its condition and those operands."""
    choices = map(operands, find(body, tirx.Select, tirx.And, tirx.Or))
    return [*choices, *(call.args for call in calls_in(body, "if_then_else"))]


def _on_integers(root: Node, *kinds: type) -> list[Node]:
    """Return the operations of these classes under `root` whose results are integers."""
    return [op for op in find(root, *kinds) if "int" in str(op.ty)]


def _does_more(sides: list[Node], than: Node) -> bool:
    """Return whether the sides divide integers, or load an element that the condition does not."""
    seen = loads(than)
    return bool(_on_integers(sides, *DIVISIONS)) or not all(is_among(e, seen) for e in loads(sides))


def _addressing(call: Node) -> list[Node]:
    """Return a call's integer arguments, if they can be an offset, a stride, a lane or a mask."""
    name = op_name(call)
    has_pointer = any(isinstance(part.ty, tvm.ir.PointerType) for part in (call, *call.args))
    if name in ATOMICS or not (has_pointer or "shuffle" in name or "sync" in name):
        return []
    numbers = [arg for arg in call.args if isinstance(arg.ty, tvm.ir.PrimType)]
    return [number for number in numbers if "int" in str(number.ty)]


def _selects(body: Node) -> bool:
    """Return whether a function compares two values from memory, as a maximum or a sort does."""
    kinds = (tirx.Max, tirx.Min, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
    compares = any(loads(op.a) and loads(op.b) for op in find(body, *kinds))
    calls = (str(call) for call in calls_in(body) if "reduce" in op_name(call))
    return compares or any("max" in text or "min" in text for text in calls)


def data_flow(
    func: Node, assignments: Iterable[tuple[Node, Node]] | None = None
) -> Callable[[Node], set[int]]:
    """Return a function that gives the positions of the parameters from which a value comes.

    Values flow through `assignments`. By default those are the definitions, stores and loop ranges
    of a TensorIR function, or the bindings of a Relax function.
    """
    if isinstance(func, relax.Function):
        bindings = find(func.body, relax.VarBinding, relax.MatchCast)
        assignments = [(binding.var, binding.value) for binding in bindings]
    elif assignments is None:
        assignments = _assignments(func.body)
    depends = nodes.Dependencies(func.body, assignments)
    positions = {key(param): position for position, param in enumerate(func.params)}
    return lambda expr: {positions[var] for var in depends.of(expr) if var in positions}


def _assignments(body: Node) -> Iterator[tuple[Node, Node]]:
    """Yield each variable or buffer that gets a value, with the expression that it comes from."""
    for stmt, _ in nodes.walk(body):
        yield from nodes.definitions(stmt) + nodes.views(stmt)
        if isinstance(stmt, tirx.BufferStore):
            yield stmt.buffer, stmt.value
        elif isinstance(stmt, tirx.For):
            yield stmt.loop_var, [stmt.min, stmt.extent]
        if isinstance(stmt, tirx.BufferStore | tirx.Bind | tirx.Evaluate):
            yield from ((buffer, stmt) for buffer in written_through_pointers(stmt))


def _copied(value: Node) -> list[Node]:
    """Return the buffer or variable that a value merely copies or casts, in a list, or else []."""
    if isinstance(value, tirx.Cast):
        return _copied(value.value)
    if isinstance(value, tvm.ir.TensorLoad):
        return [value.source]
    return [value] if isinstance(value, tirx.Var) else []


def _in_function(module: Module, sizes: dict[int, int]) -> list[Use]:
    """Return the use of each parameter of a TensorIR function."""
    func = module["main"]
    body = func.body
    flow = data_flow(func)
    copies = data_flow(func, [(target, _copied(value)) for target, value in _assignments(body)])

    splits = _on_integers(body, *DIVISIONS, *_SHIFTS)
    bits = [op.a for op in splits] + [x for op in find(body, *_BITWISE) for x in operands(op)]
    bits += [call.args[0] for call in calls_in(body, "popcount", "clz", "reinterpret")]
    lengths = [loop.extent for loop in find(body, tirx.For)]
    lengths += [loop.condition for loop in find(body, tirx.While)]
    powers = [call.args[-1] for call in calls_in(body, "pow", *_EXPONENTIALS)]

    counts = flow(lengths)
    as_bits = copies(list(map(_copied, bits)))
    steers = counts | flow([*powers, *(op.b for op in splits)])
    if outside_calls(module) or len(module.functions) > 1:  # a callee may do anything
        steers = flow(func.params)
    multiplied = flow(_on_integers(body, tirx.Mul))
    as_float = flow([cast for cast in find(body, tirx.Cast) if "float" in str(cast.ty)])
    ranges = _index_ranges(func, flow, sizes, counts, as_bits)
    return [
        Use(ranges.get(n), n in steers, n in as_bits, n in multiplied, n in as_float)
        for n in range(len(func.params))
    ]


def _in_model(model: Module) -> list[Use]:
    """Return the use of each input of a model, from the kernels' arguments that it flows into."""
    main = model["main"]
    flow = data_flow(main)
    found: list[list[Use]] = [[] for _ in main.params]
    for call in calls_in(main.body):
        if name := callee_of(call, model):
            pairs = zip(call.args[1].fields, _in_function(isolate(model, name), {}), strict=False)
        else:
            pairs = zip([call], [Use(steers=True)], strict=True)
        for argument, use in pairs:
            for position in flow(argument):
                found[position].append(use)
    return list(map(_all_of, found))


def _all_of(uses: Sequence[Use]) -> Use:
    """Combine several uses of one input into a use that satisfies them all."""
    ranges = [use.index_range for use in uses if use.index_range]
    high = min((high for _, high in ranges), default=0)
    multiplied = any(use.multiplied for use in uses)
    return Use(
        (min(high, max(low for low, _ in ranges)), high) if ranges else None,
        any(use.steers for use in uses),
        any(use.as_bits for use in uses) and not multiplied,  # it may be the product that is split
        multiplied,
        any(use.as_float for use in uses),
    )


def _index_ranges(
    func: Node,
    sources: Callable[[Node], set[int]],
    sizes: dict[int, int],
    counts: set[int],
    split: set[int],
) -> dict[int, Range]:
    """Return, by position, the values of each integer parameter that keep its indices in bounds.

    `sources` gives the parameters that an expression comes from. The parameters in `counts` give
    the length of a loop, and those in `split` are divided or masked. Each upper end is found by
    bisection.
    """
    dtypes = {n: _dtype(p) for n, p in enumerate(func.params) if "int" in _dtype(p)}
    # A vector of indices is tested at its first lane.
    firsts = ((getattr(index, "base", index), size) for index, size in indices_in(func.body))
    indices = [(index, size) for index, size in firsts if sources(index) & dtypes.keys()]
    if not indices:
        return {}

    def overruns(ranges: dict[int, Range]) -> set[int]:
        bounds = _Bounds(func, ranges, sizes)
        return {n for n, (index, size) in enumerate(indices) if not bounds.within(index, size)}

    ranges = {n: (0, 0) for index, _ in indices for n in sources(index) & dtypes.keys()}
    for n in ranges:  # a count starts at 1, and so does an index from which 1 is taken
        if n in counts or overruns(ranges | {n: (1, 1)}) < overruns(ranges):
            ranges[n] = 1, 1
    guarded = overruns(ranges)  # no value helps these, so a condition must keep them in bounds
    for n in split & ranges.keys():
        whole = int(np.iinfo(dtypes[n]).min), min(int(np.iinfo(dtypes[n]).max), 2**62)
        if not guarded and not overruns(ranges | {n: whole}):
            del ranges[n]  # a mask keeps any value in bounds

    fixed = _Bounds(func, ranges, sizes)
    limits = {}
    for n in ranges:
        # A clamp hides an overrun from these bounds, so the size of the axis is a limit too.
        shortest = min(fixed.of(size)[0] for index, size in indices if n in sources(index))
        limit = _MAX_INDEX if n in split and not guarded else shortest - (n not in counts)
        limits[n] = min(limit, int(np.iinfo(dtypes[n]).max))

    def raised(chosen: list[int], high: int) -> dict[int, Range]:
        ends = {n: (ranges[n][0], max(ranges[n][1], min(high, limits[n]))) for n in chosen}
        return ranges | ends

    # All rise together at first, so that one cannot use up the room in an index that they share.
    for chosen in (list(ranges), *([n] for n in ranges if len(ranges) > 1)):
        highs = range(max((limits[n] for n in chosen), default=0) + 1)
        too_high = bisect_left(highs, True, key=lambda h: overruns(raised(chosen, h)) > guarded)
        ranges = raised(chosen, too_high - 1)
    return ranges


def _dtype(param: Node) -> str:
    return str(param.dtype if tirx.is_buffer_var(param) else param.ty)


class _Bounds:
    """Interval analysis of integer expressions, given the ranges of some parameters."""

    def __init__(self, func: Node, ranges: dict[int, Range], sizes: dict[int, int]) -> None:
        self._held = {key(func.params[n]): ends for n, ends in ranges.items()}
        for var in nodes.variables([param.shape for param in buffer_params(func)]):
            size = sizes.get(var, SMALLEST_SAMPLE)
            self._held[var] = size, size
        self._analyzer = tvm.sym.Analyzer()
        for stmt, _ in nodes.walk(nodes.launches_as_loops(func.body)):
            if isinstance(stmt, tirx.For):
                low = self.of(stmt.min)[0]
                last = stmt.min + stmt.extent - 1
                high = self.of(self._analyzer.simplify(last))[1]
                self._held[key(stmt.loop_var)] = low, max(low, high)
            stored = [(stmt.buffer, stmt.value)] if isinstance(stmt, tirx.BufferStore) else []
            for target, value in nodes.definitions(stmt) + stored:
                if "int" in str(value.ty) and isinstance(value.ty, tvm.ir.PrimType):
                    ends = *self.of(value), *self._held.get(key(target), ())
                    self._held[key(target)] = min(ends), max(ends)

    def of(self, expr: Node) -> Range:
        bound = self._analyzer.const_int_bound(self._with_stand_ins(expr))
        return int(bound.min_value), int(bound.max_value)

    def within(self, index: Node, size: Node) -> bool:
        low, high = self.of(index)
        return low >= 0 and high < self.of(size)[0]

    def _with_stand_ins(self, expr: Node) -> Node:
        """Replace each load or variable whose range is known with a bounded variable."""

        def stand_in(node: Node) -> Node:
            is_load = isinstance(node, tvm.ir.TensorLoad)
            ends = self._held.get(key(node.source if is_load else node))
            if not ends or (not is_load and tirx.is_buffer_var(node)):
                return node
            var = tirx.Var("value", node.ty)
            self._analyzer.update(var, tvm.sym.ConstIntBound(*ends))
            return var

        return tvm_ffi.structural_map(expr, ((tvm.ir.TensorLoad, tirx.Var), stand_in))
