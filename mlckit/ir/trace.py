"""Replays a schedule's trace, and catches the module around each primitive."""

import ast
import inspect
import keyword
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from mlckit.ir.nest import loop_id
from mlckit.ir.nodes import Node, key
from mlckit.ir.program import Module

_WRONG_START = (
    "Replaying this schedule's trace from `start` {}. "
    "`start` must be the program that the Schedule was made from."
)
# These take a block only as a handle, never by name.
_NEED_HANDLES = {
    *("add_unit_loop", "annotate", "annotate_buffer_access", "blockize", "read_at"),
    *("reorder_block_iter_var", "tensorize", "unannotate", "unsafe_hide_buffer_access", "write_at"),
}


@dataclass(frozen=True)
class LoopRef:
    id: str


@dataclass(frozen=True)
class BlockRef:
    name: str


Operand = LoopRef | BlockRef | int | float | None


@dataclass(frozen=True)
class Application:
    """One primitive, as it was applied."""

    primitive: str
    line: str  # as TVM prints it: `l5, l6 = sch.split(loop=l3, ...)`
    inputs: dict[str, Operand]  # what the line's names stood for before the call
    outputs: dict[str, Operand]
    before: Module
    after: Module


def replay(trace: Node, start: Module, end: Module) -> list[Application]:
    """The primitives of `trace`, without its look-ups and sampling."""
    replayer = _Replayer(trace, start)
    try:
        trace.apply_to_schedule(replayer.sch, False, replayer.before_instruction)
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(_WRONG_START.format("fails")) from error
    replayer.finish_instruction()
    if not tvm_ffi.structural_equal(replayer.sch.mod, end, map_free_vars=True):
        raise ValueError(_WRONG_START.format("gives a different program"))
    return replayer.applications


class _Replayer:
    """TVM asks for a decision before every instruction. That is the moment to look around."""

    def __init__(self, trace: Node, start: Module) -> None:
        # The trace was accepted once already, perhaps with TVM's checks turned off.
        self.sch = s_tir.Schedule(start, enable_check=False)
        self.lines = iter(_python_lines(trace))
        self.names: dict[int, str] = {}
        self.pending: tuple[str, dict[str, Operand], Module] | None = None
        self.applications: list[Application] = []

    def before_instruction(self, _: Node, inputs: Node, _attrs: Node, decision: Node) -> Node:
        self.finish_instruction()
        handles = [h for h in _flatten(inputs) if is_handle(h) and key(h) in self.names]
        operands = {self.names[key(handle)]: operand_of(self.sch, handle) for handle in handles}
        self.pending = str(next(self.lines)), operands, self.sch.mod
        return decision

    def finish_instruction(self) -> None:
        if self.pending is None:
            return
        line, inputs, before = self.pending
        targets, _, call = line.partition("sch.")
        names = re.findall(r"\w+", targets)
        results = list(self.sch.trace.insts[-1].outputs) if names else []
        self.names |= {key(handle): name for handle, name in zip(results, names, strict=True)}
        primitive = call.partition("(")[0]
        if not primitive.startswith(("get_", "sample_", "enter_postproc")):
            outputs = {self.names[key(handle)]: operand_of(self.sch, handle) for handle in results}
            self.applications.append(
                Application(primitive, line, inputs, outputs, before, self.sch.mod)
            )


def operand_of(sch: Node, handle: Node) -> Operand:
    try:
        value = sch.get(handle)
    except TypeError:
        return None  # sample_compute_location can answer "inline" or "root", which are no loops
    if isinstance(value, tirx.For):
        return LoopRef(loop_id(value))
    if isinstance(value, s_tir.SBlock):
        return BlockRef(str(value.name_hint))
    number: int | float = getattr(value, "value", value)
    return number


def _python_lines(trace: Node) -> list[str]:
    """TVM cannot print decompose_padding, so the like-shaped decompose_reduction stands in."""
    stand_in = s_tir.schedule.InstructionKind.get("DecomposeReduction")
    instructions = list(trace.insts)
    paddings = [n for n, inst in enumerate(instructions) if inst.kind.name == "DecomposePadding"]
    for n in paddings:
        inst = instructions[n]
        instructions[n] = s_tir.schedule.Instruction(stand_in, inst.inputs, [], inst.outputs)
    lines = list(map(str, s_tir.Trace(instructions, trace.decisions).as_python()))
    for n in paddings:
        lines[n] = lines[n].replace("decompose_reduction", "decompose_padding")
    return lines


def is_handle(value: object) -> bool:
    return isinstance(value, s_tir.schedule.LoopRV | s_tir.schedule.SBlockRV | tirx.Var)


def _flatten(values: Node) -> list[Node]:
    nested = (_flatten(v) if isinstance(v, tvm_ffi.Array | list) else [v] for v in values)
    return [value for group in nested for value in group]


@cache
def _parameters(primitive: str) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(getattr(s_tir.Schedule, primitive)).parameters.items())[1:])


def write_call(applied: Application, loop_names: dict[str, str]) -> tuple[str, dict[str, Any]]:
    """The call as a student would write it, and its literal arguments by parameter name."""
    try:
        statement = ast.parse(applied.line).body[0]
    except SyntaxError:  # TVM does not escape the quotes inside a string
        return applied.line, {}
    call = next(node for node in ast.walk(statement) if isinstance(node, ast.Call))

    def spell(operand: Operand) -> ast.expr:
        if isinstance(operand, LoopRef):
            return ast.Name(loop_names.get(operand.id, "loop"))
        if not isinstance(operand, BlockRef):
            return ast.Constant(operand)
        if applied.primitive in _NEED_HANDLES:
            return ast.Call(ast.Name("sch.get_sblock"), [ast.Constant(operand.name)], [])
        return ast.Constant(operand.name)

    class Speller(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return spell(applied.inputs[node.id]) if node.id in applied.inputs else node

    Speller().visit(call)
    parameters = _parameters(applied.primitive)
    literals, arguments = {}, [_source(argument) for argument in call.args]
    positional = iter(parameters)
    for given in call.keywords:
        name = str(given.arg)
        try:
            literals[name] = ast.literal_eval(given.value)
        except ValueError:
            literals[name] = _source(given.value)
        default = parameters[name].default if name in parameters else inspect.Parameter.empty
        if next(positional, None) == name and default is inspect.Parameter.empty:
            arguments.append(("factors=" if name == "factors" else "") + _source(given.value))
        elif literals[name] != default:
            arguments.append(f"{name}={_source(given.value)}")

    results = ", ".join(_variable(output, loop_names) for output in applied.outputs.values())
    return f"{results and results + ' = '}sch.{applied.primitive}({', '.join(arguments)})", literals


def _source(node: ast.expr) -> str:
    """`ast.unparse`, with the double quotes that the lessons use."""
    text = ast.unparse(node)
    return text if '"' in text or "\\" in text else text.replace("'", '"')


def _variable(output: Operand, loop_names: dict[str, str]) -> str:
    if isinstance(output, LoopRef):
        return loop_names.get(output.id, "loop")
    name = output.name if isinstance(output, BlockRef) else "result"
    return name if name.isidentifier() and not keyword.iskeyword(name) else "block"
