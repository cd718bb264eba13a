"""Prints expressions the way a student writes them, without TVM's casts and constant wrappers."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

import tvm
from tvm import tirx

from mlckit.ir.nodes import Node, constant, key, op_name, range_of

# Python's own precedence; a higher number binds tighter.
_OPERATORS = {
    tirx.Or: ("or", 1),
    tirx.And: ("and", 2),
    tirx.EQ: ("==", 4),
    tirx.NE: ("!=", 4),
    tirx.LT: ("<", 4),
    tirx.LE: ("<=", 4),
    tirx.GT: (">", 4),
    tirx.GE: (">=", 4),
    tirx.BitwiseOr: ("|", 5),
    tirx.BitwiseXor: ("^", 6),
    tirx.BitwiseAnd: ("&", 7),
    tirx.LShift: ("<<", 8),
    tirx.RShift: (">>", 8),
    tirx.Add: ("+", 9),
    tirx.Sub: ("-", 9),
    tirx.Mul: ("*", 10),
    tirx.Div: ("/", 10),
    tirx.FloorDiv: ("//", 10),
    tirx.FloorMod: ("%", 10),
}
_COMPARISON = 4
_FUNCTIONS = {tirx.Min: "T.min", tirx.Max: "T.max", tirx.Mod: "T.truncmod"}


class Printer:
    """Turns an expression into text when called. No two variables in scope get the same name."""

    def __init__(self, scalars: Container[int] = ()) -> None:
        """`scalars` has the keys of one-element buffers to print as plain variables."""
        self._names: dict[int, str] = {}
        self.scalars = scalars

    def define(self, var: Node) -> str:
        """Give a variable a name that is unique in the current scope, and return that name."""
        if key(var) not in self._names:
            name = wanted = self.spell(str(var.name) or "_")
            taken = set(self._names.values())
            copy = 0
            while name in taken:
                copy += 1
                name = f"{wanted}_{copy}"
            self._names[key(var)] = name
        return self._names[key(var)]

    def spell(self, name: str) -> str:
        """Adapt a variable's name. A subclass can override this to avoid keywords."""
        return name

    def rename(self, var: Node, name: str) -> None:
        self._names[key(var)] = name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget, on exit, the variables that were defined inside."""
        outer = dict(self._names)
        yield
        self._names = outer

    def join(self, exprs: Iterable[Node]) -> str:
        return ", ".join(map(self, exprs))

    def element(self, buffer: Node, indices: Iterable[Node]) -> str:
        if key(buffer) in self.scalars:
            return self(buffer)
        return f"{self(buffer)}[{self.join(indices) or '()'}]"

    def region(self, region: Node) -> str:
        def span(part: Node) -> str:
            if constant(part.extent) == 1:
                return self(part.min)
            return f"{self(part.min)}:{self(part.min + part.extent)}"

        return f"{self(region.source)}[{', '.join(map(span, region.region))}]"

    def header(self, stmt: Node) -> str:
        """Return the first line of a statement."""
        match stmt:
            case tirx.BufferStore():
                return f"{self.element(stmt.buffer, stmt.indices)} = {self(stmt.value)}"
            case tirx.Bind():
                return f"{self.define(stmt.var)} = {self(stmt.value)}"
            case tirx.IfThenElse():
                return f"if {self(stmt.condition)}:"
            case tirx.While():
                return f"while {self(stmt.condition)}:"
            case tirx.For():
                return f"for {self(stmt.loop_var)} in range({self.join(range_of(stmt))}):"
            case tirx.AttrStmt(attr_key="tirx.device_entry"):
                return "T.device_entry()"
            case tirx.AttrStmt():
                return f"with T.attr({str(stmt.attr_key)!r}, {self(stmt.value)}):"
            case tirx.Evaluate():
                return self(stmt.value)
            case tirx.TilePrimitiveCall():
                scope = "" if stmt.scope.name == "thread" else f"{stmt.scope.name}."
                shown = (arg for arg in stmt.args if isinstance(arg, tvm.ir.Expr))
                return f"Tx.{scope}{str(stmt.op.name).rpartition('.')[2]}({self.join(shown)})"
        return str(stmt.script()).splitlines()[-1].strip()

    def callee(self, call: Node) -> str:
        """Return the name of what a call calls, as it is written in TVMScript."""
        name = op_name(call)
        if name == "cuda.func_call":
            return f"the CUDA function {call.args[0].value}"
        if name.startswith("ptx.") and name != "ptx.addr":
            family = str(call.op.get_attr("TScriptPrinterName")).removeprefix("ptx.").rstrip("_")
            return f'T.ptx["{".".join([family, *ptx_parts(call)[1]])}"]'
        return f"T.{name}" if isinstance(call.op, tvm.ir.Op) else name

    def call(self, call: Node) -> str:
        name = op_name(call)
        args = list(call.args)
        if name == "address_of" and isinstance(args[0], tvm.ir.TensorLoad):
            return f"{self(args[0].source)}.ptr_to([{self.join(args[0].indices)}])"
        if name == "buffer_data":
            return f"{self(args[0])}.data"
        if name == "tvm_access_ptr":
            buffer = self(args[1]).removesuffix(".data")
            mode = {1: "r", 2: "w"}.get(constant(args[4]) or 0)
            offset = "" if constant(args[2]) == 0 else f", offset={self(args[2])}"
            return f'{buffer}.access_ptr("{mode or "rw"}"{offset})'
        if name == "cuda.cvta_generic_to_shared":
            return self(args[0])
        if name in ("cuda.warp_reduce", "cuda.cta_reduce"):
            name = name.replace("reduce", str(args.pop(1).value))
            if name.startswith("cuda.warp") and constant(args[1]) == 32:
                args = args[:1]
        if name.startswith("ptx.") and name != "ptx.addr":
            operands, _, flags = ptx_parts(call)
            predicate = f", pred={self(operands.pop())}" if "pred" in flags else ""
            return f"{self.callee(call)}({self.join(operands)}{predicate})"
        if name == "cuda.func_call":  # its last argument is its source code
            return f"T.{name}({self.join(args[:-1])}, ...)"
        if name in ("break_loop", "continue_loop"):
            return name.removesuffix("_loop")
        return f"{'T.' if isinstance(call.op, tvm.ir.Op) else ''}{name}({self.join(args)})"

    def __call__(self, expr: Node, tightness: int = 0) -> str:
        """Return an expression's text, in brackets if it binds less tightly than `tightness`."""
        kind = type(expr)
        if kind is tirx.Var:
            return self._names.get(key(expr)) or str(expr.name)
        if kind is tirx.IntImm:
            return str(bool(expr.value) if expr.ty.dtype == "bool" else expr.value)
        if kind is tirx.FloatImm:
            return str(float(f"{expr.value:.7g}"))
        if kind is tvm.ir.TensorLoad:
            return self.element(expr.source, expr.indices)
        if kind in _OPERATORS:
            symbol, level = _OPERATORS[kind]
            left_level = level + 1 if level == _COMPARISON else level  # a < b < c would chain
            text = f"{self(expr.a, left_level)} {symbol} {self(expr.b, level + 1)}"
            return f"({text})" if level < tightness else text
        if kind in _FUNCTIONS:
            return f"{_FUNCTIONS[kind]}({self(expr.a)}, {self(expr.b)})"
        if kind is tirx.Not:
            return f"(not {self(expr.a, 3)})" if tightness > 3 else f"not {self(expr.a, 3)}"
        if kind is tirx.Cast:
            return f"T.{expr.ty.dtype}({self(expr.value)})"
        if kind is tirx.Ramp and constant(expr.stride) == 1:
            return f"{self(expr.base)} : {self(expr.base, 9)} + {self(expr.lanes)}"
        if kind is tirx.Select:
            return f"T.Select({self.join([expr.condition, expr.true_value, expr.false_value])})"
        if kind is tvm.ir.Call:
            return self.call(expr)
        if kind is tvm.ir.TensorRegion:
            return self.region(expr)
        if kind is tvm.ir.StringImm:
            return f'"{expr.value}"'
        return str(expr).splitlines()[-1]


def ptx_parts(call: Node) -> tuple[list[Node], list[str], list[str]]:
    """Split a PTX call into its operands, the parts of its name, and flags such as "pred"."""
    words = [str(arg.value) for arg in call.args if isinstance(arg, tvm.ir.StringImm)]
    operands = list(call.args)[: len(call.args) - len(words)]
    flags = words.pop().split(",") if words else []
    return operands, list(filter(None, words)), list(filter(None, flags))
