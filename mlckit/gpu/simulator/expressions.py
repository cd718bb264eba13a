"""Compiles an expression to a Python closure that evaluates it for every thread at once.

Each closure comes with flags for what its value depends on. They let the compiler cache values
that depend only on the thread, and skip taint tracking for values that cannot be undefined.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from mlckit.gpu.instruction_set import INSTRUCTIONS, Operand
from mlckit.gpu.records import Address, Const, Expr, Op, Place, Var, bytes_of
from mlckit.gpu.simulator.intrinsics import INTRINSICS
from mlckit.gpu.simulator.machine import Machine, Pointer, Value
from mlckit.gpu.simulator.values import (
    FUNCTIONS,
    convert,
    load_local,
    reinterpret,
    saturated,
    truncated_remainder,
)
from mlckit.ir.findings import Unsupported

Thunk = Callable[[], Value]

# Bit flags for what a value depends on. With only LOOP, all threads share the value.
THREAD = 1
LOOP = 2
DATA = 4


_DIVISIONS = ("Div", "Mod", "FloorDiv", "FloorMod")
_BRANCHES = ("if_then_else", "Select", "And", "Or")
_KEEP_THEIR_TYPE = ("Add", "Sub", "Mul", "Min", "Max", "Broadcast", "likely", *_DIVISIONS)


class ExpressionCompiler:
    """Compiles the expressions of one function. Calling it returns an expression's closure."""

    def __init__(self, machine: Machine) -> None:
        self.m = machine
        self.variables: dict[str, int] = dict.fromkeys(machine.batch.indices, THREAD)
        self.locals: set[str] = set()
        self._known: dict[Expr, tuple[Thunk, int]] = {}

    def __call__(self, expr: Expr) -> Thunk:
        return self.compile(expr)[0]

    def compile(self, expr: Expr) -> tuple[Thunk, int]:
        """Return an expression's closure, and the flags for what its value depends on."""
        if expr not in self._known:
            thunk, depends = self._compile(expr)
            is_fixed = depends == THREAD and isinstance(expr, Op)
            self._known[expr] = (self._memoized(thunk) if is_fixed else thunk), depends
        return self._known[expr]

    def depends(self, *exprs: Expr) -> int:
        """Return the flags for what any of these expressions depends on."""
        return reduce(operator.or_, (self.compile(expr)[1] for expr in exprs), 0)

    def _memoized(self, thunk: Thunk) -> Thunk:
        """Wrap a closure so that it is evaluated only once for each batch of blocks."""
        m = self.m
        slot = len(self._known)

        def remembered() -> Value:
            if slot not in m.fixed:
                m.fixed[slot] = thunk()
            return m.fixed[slot]

        return remembered

    def _compile(self, expr: Expr) -> tuple[Thunk, int]:
        match expr:
            case Const():
                value = expr.value if expr.dtype == "str" else convert(expr.value, expr.dtype)
                return lambda: value, 0
            case Var():
                return self._variable(expr.name)
            case Place():
                return self._load(expr), DATA
            case Address(place):
                start, offset = self.address(place, "points at")
                return lambda: Pointer(place, start(), int(offset())), DATA
        args = list(map(self, expr.args))
        depends = self.depends(*expr.args)
        if expr.name in _BRANCHES:
            return self._branch(expr, args, depends), depends
        if expr.name in INTRINSICS:
            return self._intrinsic(expr, args), DATA
        if expr.name in _DIVISIONS and "int" in expr.dtype:
            divisor_varies = self.depends(expr.args[1])
            return self._divide(expr, *args), depends | DATA if divisor_varies else depends
        if expr.name in ("Ramp", "Lane", "Vector"):
            return self._vector(expr, args), depends | THREAD
        return self._function(expr, args), depends

    def _variable(self, name: str) -> tuple[Thunk, int]:
        """Compile a variable's read, which passes on any taint that the variable holds."""
        m = self.m
        values = m.variables
        depends = self.variables.get(name, LOOP)

        def maybe_tainted() -> Value:
            if taint := m.tainted_variables.get(name):
                m.add_taint(*taint)
            return values[name]

        return (maybe_tainted if depends & DATA else lambda: values[name]), depends

    def _function(self, expr: Op, args: list[Thunk]) -> Thunk:
        """Compile an operator, a cast or a math function."""
        function = FUNCTIONS.get(expr.name)
        dtype = expr.dtype
        source = expr.args[0].dtype if expr.args else ""
        if expr.name == "reinterpret" and bytes_of(source) == bytes_of(dtype):
            return lambda: convert(np.asarray(args[0](), source).view(dtype), dtype)
        if expr.name == "reinterpret":
            lanes = expr.lanes * bytes_of(dtype) // bytes_of(source)
            return lambda: reinterpret(self.m.wide(args[0](), lanes).astype(source), dtype)
        if expr.name == "Cast" and "float" in source and "int" in dtype:
            return lambda: saturated(args[0](), dtype)
        if function is None:
            raise Unsupported(f"a call to T.{expr.name}")
        if len(args) == 2 and (expr.name in _KEEP_THEIR_TYPE or dtype == "bool"):
            a, b = args
            if isinstance(expr.args[1], Const):
                fixed = b()
                return lambda: function(a(), fixed)
            return lambda: function(a(), b())
        return lambda: convert(function(*(arg() for arg in args)), dtype)

    def _divide(self, expr: Op, a: Thunk, b: Thunk) -> Thunk:
        """Compile an integer division or remainder, which reports a zero divisor."""
        m = self.m

        def truncated(x: Value, y: Value) -> Value:
            return (x - truncated_remainder(x, y)) // y

        function = truncated if expr.name == "Div" else FUNCTIONS[expr.name]

        def divide() -> Value:
            x = a()
            y = b()
            if type(y) is not int or y == 0:
                m.forbid(np.atleast_2d(y == 0).any(axis=0), "division-by-zero")
            return function(x, y)

        return divide

    def _branch(self, expr: Op, args: list[Thunk], depends: int) -> Thunk:
        """Compile a conditional or a short-circuit operator.

        Each side is evaluated only for the threads that take it, so a guarded load is skipped.
        """
        m = self.m
        test = args[0]
        sides = args[1:]
        if expr.name == "And":
            sides.append(self(Const(False, "bool")))
        elif expr.name == "Or":
            sides.insert(0, self(Const(True, "bool")))
        by_lane = expr.lanes > 1 and getattr(expr.args[0], "lanes", 1) > 1
        masks_nothing = by_lane or not depends & DATA

        def branch() -> Value:
            holds = test()
            if not isinstance(holds, np.ndarray):
                return sides[0]() if holds else sides[1]()
            if masks_nothing:
                return convert(np.where(holds, sides[0](), sides[1]()), expr.dtype)
            outer = m.mask
            values = []
            masks = m.narrow(holds, True), m.narrow(holds, False)
            for side, mask in zip(sides, masks, strict=True):
                m.mask = mask
                values.append(side() if mask.count else convert(0, expr.dtype))
            m.mask = outer
            return convert(np.where(holds, *values), expr.dtype)

        return branch

    def _vector(self, expr: Op, args: list[Thunk]) -> Thunk:
        """Compile the construction of a vector, or the extraction of one lane."""
        m = self.m
        lanes = np.arange(expr.lanes, dtype=np.int32)[:, None]

        def wide(value: Value) -> Value:
            value = np.asarray(value, expr.dtype)
            return np.broadcast_to(value, (*value.shape[:-1], m.batch.size))

        def lane() -> Value:
            vector = wide(args[0]())
            return vector[args[1]()] if vector.ndim == 2 else vector

        return {
            "Ramp": lambda: wide(args[0]() + lanes * args[1]()),
            "Vector": lambda: np.stack([wide(arg()) for arg in args]),
            "Lane": lane,
        }[expr.name]

    def _intrinsic(self, expr: Op, args: list[Thunk]) -> Thunk:
        """Compile a call to a function in `INTRINSICS`."""
        m = self.m
        function = INTRINSICS[expr.name]
        for n, operand in enumerate(INSTRUCTIONS[expr.name].operands[: len(args)]):
            if operand.values and not isinstance(expr.args[n], Const):
                args[n] = self._one_of(operand, args[n])

        def call() -> Value:
            outer = m.taint
            m.taint = None  # the intrinsic must see only the taint of its own arguments
            value = function(m, *(arg() for arg in args))
            if outer:
                m.add_taint(*outer)
            return value if value is None else convert(value, expr.dtype)

        return call

    def _one_of(self, operand: Operand, thunk: Thunk) -> Thunk:
        """Wrap an argument to check at run time that it is legal and the same in all threads."""
        m = self.m

        def tested() -> Value:
            values = m.mask.take(m.wide(thunk()))
            illegal = ~np.isin(values, operand.values)
            if illegal.any():
                n = illegal.argmax()
                reason = operand.refusal(int(values[n])).reason
                raise m.stop("illegal", m.mask.columns[n], detail=reason)
            if (values != values[0]).any():
                raise Unsupported(f"a call whose {operand.name} differs between threads")
            return int(values[0])

        return tested

    def address(self, place: Place, verb: str) -> tuple[Thunk, Thunk]:
        """Compile an index to two closures: its per-thread part, and its shared offset."""
        own = []
        shared = []
        for term in _terms(place.start):
            if self.depends(term) in (0, LOOP):
                shared.append(term)
            else:
                own.append(term)
        return self.index(replace(place, start=_sum(own)), verb), self(_sum(shared))

    def index(self, place: Place, verb: str) -> Thunk:
        """Compile a place's start index, with a bounds check for each of its axes."""
        m = self.m
        start = self.untainted(place.start, "uses it as an index")
        axes = [(self(index), self(size)) for index, size in place.axes]

        def tested() -> Value:
            value = start()
            m.require_on_axes(place.memory, verb, [(index(), size()) for index, size in axes])
            return value

        return tested if axes else start

    def untainted(self, expr: Expr, use: str = "branches on it") -> Thunk:
        """Compile an expression whose value must be defined.

        `use` describes the use for the report.
        """
        m = self.m
        thunk, depends = self.compile(expr)

        def checked() -> Value:
            outer = m.taint
            m.taint = None
            value = thunk()
            m.use_taint(use)
            m.taint = outer
            # A local's value is a view, which must not change under whoever keeps it.
            return value.copy() if isinstance(value, np.ndarray) else value

        return checked if depends & DATA else thunk

    def _load(self, place: Place) -> Thunk:
        m = self.m
        if place.memory in self.locals:
            index = self.index(place, "reads")
            return lambda: load_local(m, place, index())
        start, offset = self.address(place, "reads")
        return lambda: m.load(place, start(), int(offset()))


def _terms(expr: Expr) -> list[Expr]:
    """Split an index into the terms of a sum, distributing constant factors."""
    match expr:
        case Op("Add", args):
            return [term for arg in args for term in _terms(arg)]
        case Op("Mul", (product, Const() as factor)):
            return [replace(expr, args=(term, factor)) for term in _terms(product)]
    return [expr]


def _sum(terms: list[Expr]) -> Expr:
    return reduce(lambda a, b: Op("Add", (a, b)), terms or [Const(0)])
