"""Rules for a TVMScript function's parameters and `return`, and for powers written as `**` or `^`.

Some concern the enclosing Python function, which builds the program and has to return it.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from tvm import relax

from mlckit.explanations import Mistake, Phase, rule
from mlckit.explanations.script import buffers, definitions_of, in_a_kernel, parameters_of
from mlckit.explanations.site import Site, is_from_tvm, reason_lines
from mlckit.explanations.syntax import (
    around,
    callee_of,
    dotted,
    header_nodes,
    last_name,
    names_under,
    nodes_under,
    parent_of,
    parts,
    start_of,
    text_of,
)
from mlckit.text import parse

Definition = ast.FunctionDef | ast.ClassDef
_DECORATORS = {"prim_func", "function", "ir_module"}


_TYPES = {"prim_func": "T.Buffer", "function": "R.Tensor"}


_POWER_FUNCTIONS = {"T": "T.pow", "te": "te.power", "R": "R.power"}


_NO_OPERATOR = "TVM's expressions have no `**`."


@rule(Phase.SCRIPT)
def indented_too_far(site: Site) -> Mistake | None:
    """Explain `return main` or `main.show()` inside the TVMScript function that it names."""
    # If an earlier cell has defined the same name, TVM blames the whole function.
    is_whole = isinstance(site.node, Definition)
    for statement in nodes_under(site.node, ast.Return) if is_whole else [site.statement]:
        for definition in _tvmscript_around(statement):
            if _names_as_a_program(site, statement, definition):
                return _unindent(statement, definition)
    return None


@rule(Phase.SCRIPT, "must have a return value")
def indented_too_little(site: Site) -> Mistake | None:
    """Explain a Relax function's `return` that sits in the enclosing Python function."""
    definitions = _tvmscript_around(site.node)
    function = definitions[0]
    for statement in _own_returns(parent_of(definitions[-1])):
        if any(definitions_of(function, last_name(part)) for part in parts(statement.value)):
            cause = f"This `return` is outside {function.name}, which therefore has no result."
            line = function.body[-1].lineno
            return Mistake(cause, f"Indent it, so that it lines up with line {line}.", statement)
    return None


@rule(Phase.SCRIPT, "auto detect buffer access region")
def buffer_from_a_block(site: Site) -> Mistake | None:
    """Explain `return C` in a block. Outside a block, it fails only when compiled."""
    for statement in nodes_under(site.node, ast.Return):
        if statement.value and (name := dotted(statement.value)) in buffers(statement):
            return Mistake(
                f"A TensorIR function cannot return the buffer {name}.",
                "Delete the `return`. The caller passes the output in, to be filled.",
                statement,
            )
    return None


@rule(Phase.PYTHON | Phase.COMPUTE)
def missing_return(site: Site) -> Mistake | None:
    """Explain a program that is None because the function that builds it has no `return`."""
    for operand in _operands(site):
        call = _last_assigned(site, operand) if isinstance(operand, ast.Name) else operand
        if not isinstance(call, ast.Call):
            continue
        function = site.value(call.func)
        source = _source_of(function)
        if not source or _own_returns(source) or not _concerns_tvm(site, function, source):
            continue
        cause = f"{text_of(operand)} is None, because {source.name} has no `return` of its own."
        advice = f"End {source.name} with `return` and what it builds."
        for program in _tvmscript(source.body)[-1:]:
            advice = (
                f"End {source.name} with `return {program.name}`, indented so that it lines up "
                f"with {_header(program)}."
            )
        return Mistake(cause, advice, operand)
    return None


@rule(Phase.SCRIPT)
def wrong_parameter_type(site: Site) -> Mistake | None:
    """Explain a parameter that has no type, or a type that does not suit its kind of function."""
    blames_signature = around(site.node, ast.arg) or site.node is site.statement
    if site.parsed is not None or not blames_signature:
        return None
    for function in nodes_under(site.statement, ast.FunctionDef):
        kinds = [_TYPES[name] for name in map(last_name, function.decorator_list) if name in _TYPES]
        for arg in function.args.args:
            if kinds and (mistake := _wrong_type(arg, kinds[0])):
                return mistake
    return None


@rule(Phase.SCRIPT)
def ill_formed(site: Site) -> Mistake | None:
    """Explain an ill-formed Relax graph by running TVM's analysis, which gives the reason."""
    if site.parsed is None or "Traceback" in site.message:
        return None
    try:
        relax.analysis.well_formed(site.parsed)
    except Exception as error:
        reason = " ".join(reason_lines(error))
        if "for R.call_tir" not in reason:
            return Mistake(reason)
        calls = [call for call in nodes_under(site.node, ast.Call) if last_name(call) == "call_tir"]
        detail = re.split("identified error: |However, ", reason)[-1].replace(
            "the PrimFunc's", "its"
        )
        if "should be None" in detail:
            detail = "no buffer is left for the output."
        return Mistake(
            f"R.call_tir does not match the function that it calls: {detail}",
            "The inputs, and then out_ty, must have the shapes and dtypes of its buffers, in "
            "order.",
            calls[0] if len(calls) == 1 else site.node,
        )
    return None


@rule(Phase.SCRIPT)
def bare_return(site: Site) -> Mistake | None:
    """Explain a `return` with no value, which is meant to end a GPU thread."""
    match site.statement:
        case ast.Return(None):
            advice = "On a GPU, end this thread with a call."
            return Mistake(
                "TVMScript has no bare `return`.", advice, site.statement, "T.thread_return()"
            )
    return None


def _tvmscript(statements: list[ast.stmt]) -> list[Definition]:
    """Return the statements that define a TVMScript function or module."""
    definitions = (each for each in statements if isinstance(each, Definition))
    return [d for d in definitions if _DECORATORS.intersection(map(last_name, d.decorator_list))]


@rule(Phase.SOURCE, r"\*\* or pow\(\)")
def double_star(site: Site) -> Mistake | None:
    """Explain `x ** 2`. In a kernel, `2 ** step` is nearly always a stride, so suggest a shift."""
    node = _failed_operation(site, ast.Pow)
    if not node or site.dialect == "R":
        return None
    if isinstance(node, ast.BinOp) and text_of(node.left) == "2" and in_a_kernel(site):
        shift = ast.unparse(ast.BinOp(ast.Constant(1), ast.LShift(), node.right))
        if isinstance(parent_of(node), ast.BinOp):
            shift = f"({shift})"
        advice = "For a whole power of 2, shift a 1. For floats there is T.pow."
        return Mistake(_NO_OPERATOR, advice, node, shift)
    if site.phase is Phase.PYTHON:
        return None
    return Mistake(_NO_OPERATOR, "Call its function.", node, _with_calls(site, node))


@rule(Phase.SOURCE, r"\^ operator|unsupported operand type\(s\) for \^")
def caret(site: Site) -> Mistake | None:
    """Explain `x ^ 2` on floats. On integers it is a valid XOR, and raises no error."""
    node = _failed_operation(site, ast.BitXor)
    if not node:
        return None
    cause = "`^` is not a power. It is bitwise XOR, which takes only integers."
    if site.phase is Phase.PYTHON:
        if not (isinstance(node, ast.BinOp) and is_from_tvm(site.value(node.left))):
            return None
        advice = "For a power, use te.power inside te.compute, or relax.op.power in a graph."
        return Mistake(cause, advice, node)
    # `^` binds more loosely than `+`, so `a^2 + b^2` has to be parsed again as a whole.
    whole: ast.AST = node
    while isinstance(parent_of(whole), ast.BinOp | ast.UnaryOp):
        whole = parent_of(whole)
    advice = (
        f"For a power, use {_POWER_FUNCTIONS[site.dialect]}, or `**` between two Python numbers."
    )
    return Mistake(cause, advice, whole, _with_calls(site, whole, carets=True))


class _PowersToCalls(ast.NodeTransformer):
    """Rewrites `a ** b` as a call of the dialect's power function, unless both are numbers."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if self._is_number(node):
            return node
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        function = ast.Name(_POWER_FUNCTIONS[self.site.dialect])
        return ast.Call(function, [self._operand(node.left), self._operand(node.right)], [])

    def _operand(self, node: ast.expr) -> ast.expr:
        if self.site.dialect == "R" and self._is_number(node):
            return ast.Name(f'R.const({ast.unparse(node)}, "float32")')
        return node

    def _is_number(self, node: ast.expr) -> bool:
        return isinstance(self.site.value(node), int | float)


def _unindent(statement: ast.stmt, named: Definition) -> Mistake:
    """Return the advice for a statement that belongs after the TVMScript definition."""
    definitions = _tvmscript_around(statement)
    program = definitions[-1]
    builder = parent_of(program)
    cause = (
        f"This line is indented inside {definitions[0].name}, so it is read as TVMScript. "
        f"{named.name} is not a program until its definition has ended."
    )
    advice = f"Unindent it, so that it lines up with {_header(program)} on line {program.lineno}."
    if isinstance(statement, ast.Return):
        if not around(builder, ast.FunctionDef):
            advice = f"Delete this line. The decorator already makes {program.name} the program."
        elif any(later.lineno > statement.lineno for later in _own_returns(builder)):
            advice = "Delete this line. The Python function around it has its own `return`."
        elif named is not program:
            advice += f" Return {program.name} there."
    elif any(later.lineno > statement.lineno for later in definitions[0].body):
        advice += " Do the same with the lines after it."
    return Mistake(cause, advice, statement)


def _tvmscript_around(node: ast.AST) -> list[Definition]:
    """Return the TVMScript function that contains a node, then its module if it has one."""
    return _tvmscript(around(node, ast.stmt))


def _header(definition: Definition) -> str:
    keyword = "class" if isinstance(definition, ast.ClassDef) else "def"
    return f"`{keyword} {definition.name}`"


def _names_as_a_program(site: Site, statement: ast.stmt, definition: Definition) -> bool:
    """Return whether a statement uses the definition's name to mean the finished program."""
    name = definition.name
    if name in parameters_of(definition) or definitions_of(statement, name):
        return False
    if not isinstance(statement, ast.Return) and f"Undefined variable: {name}" not in site.message:
        return False
    for use in header_nodes(statement, ast.Name):
        if use.id == name:
            parent = parent_of(use)
            if isinstance(definition, ast.ClassDef):
                return not isinstance(parent, ast.Attribute)  # Module.f is valid TVMScript
            # `add(...)` inside `add` means an operator, and `add[i]` means a buffer.
            return callee_of(parent) is not use and not isinstance(parent, ast.Subscript)
    return False


def _own_returns(node: ast.AST) -> list[Any]:
    """Return the statements that return a value from a function, skipping nested functions."""
    found = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and child.value:
            found.append(child)
        elif not isinstance(child, Definition):
            found += _own_returns(child)
    return found


def _operands(site: Site) -> list[ast.expr]:
    """Return the expressions from which the failed operation expected a program."""
    statement = site.statement
    match site.node:
        case ast.Attribute(owner) | ast.Subscript(owner):
            return [owner]
        case ast.Call(_, [first, *_]):
            return first.values if isinstance(first, ast.Dict) else parts(first)
    if isinstance(statement, ast.Assign) and site.node in (statement, *statement.targets):
        return [statement.value]  # it could not be unpacked
    return []


def _last_assigned(site: Site, name: ast.Name) -> ast.expr | None:
    """Return the expression last assigned to a variable, if the variable's value is None."""
    if site.value(name) is not None:
        return None
    for statement in _earlier_assignments(site):
        for target, value in zip(parts(statement.targets[0]), parts(statement.value), strict=False):
            if dotted(target) == name.id:
                return value
    return None


def _earlier_assignments(site: Site) -> Iterator[ast.Assign]:
    """Yield the assignments above the failing statement, latest first, then earlier cells'."""
    scopes = around(site.node, ast.FunctionDef, ast.Module)
    for statement in reversed(nodes_under(site.source.tree, ast.Assign)):
        is_visible = around(statement, ast.FunctionDef, ast.Module)[0] in scopes
        if is_visible and start_of(statement) < start_of(site.statement):
            yield statement
    for cell in reversed(site.names.get("_ih", [])[:-1]):  # IPython's input history
        with suppress(SyntaxError):
            yield from (s for s in reversed(parse(cell).body) if isinstance(s, ast.Assign))


def _source_of(function: object) -> ast.FunctionDef | None:
    """Parse a plain function. Return None if a decorator or a `yield` could change its result."""
    if not inspect.isfunction(function) or inspect.isgeneratorfunction(function):
        return None
    source = parse(textwrap.dedent(inspect.getsource(function))).body[0]
    return source if isinstance(source, ast.FunctionDef) and not source.decorator_list else None


def _concerns_tvm(site: Site, function: FunctionType, source: ast.FunctionDef) -> bool:
    """Return whether the function, or the code that failed on its result, uses TVM or mlckit."""
    values = [
        *map(function.__globals__.get, names_under(source)),
        *map(site.names.get, names_under(site.node)),
    ]
    return any(is_from_tvm(value) or getattr(value, "__name__", "") == "mlckit" for value in values)


def _wrong_type(arg: ast.arg, wanted: str) -> Mistake | None:
    advice = f'Give it a shape and a dtype, as in {arg.arg}: {wanted}((n,), "float32").'
    if arg.arg == "self":
        return Mistake("A module's functions are not methods.", "Delete `self`.", arg)
    if not (annotation := arg.annotation):
        return Mistake(f"The parameter {arg.arg} has no type.", advice, arg)
    given = text_of(callee_of(annotation))
    if isinstance(annotation, ast.Call) and given != wanted and given in _TYPES.values():
        cause = f"This kind of function takes {wanted}, but {arg.arg} is {given}."
        return Mistake(cause, "", arg, {annotation.func: wanted})
    text = text_of(annotation)
    cause = f"{text} is not one of TVMScript's types."
    if text in ("int", "float") and wanted == "T.Buffer":
        advice = f"Use T.{text}32. A size can simply come from the Python function around."
        return Mistake(cause, advice, arg)
    if last_name(annotation) in ("ndarray", "array", "list"):
        return Mistake(cause, advice, arg)
    return None


def _failed_operation(site: Site, operator: type[ast.operator]) -> ast.AST | None:
    """Return the failed `a op b` or `a op= b`. For the second, TVM blames only `a`."""
    node = site.statement if site.node is getattr(site.statement, "target", None) else site.node
    return node if isinstance(getattr(node, "op", None), operator) else None


def _carets_to_stars(text: str) -> str:
    """Replace each `^` outside square brackets. One in an index is a real XOR."""
    result, *pieces = text.split("^")
    for piece in pieces:
        result += ("**" if result.count("[") == result.count("]") else "^") + piece
    return result


def _with_calls(site: Site, node: ast.AST, carets: bool = False) -> str:
    """Return a node's source text with each power rewritten as a function call."""
    text = text_of(node)
    if isinstance(node, ast.AugAssign):
        target = text_of(node.target)
        return f"{target} = {_POWER_FUNCTIONS[site.dialect]}({target}, {text_of(node.value)})"
    if "#" in text:  # a comment would swallow the lines that were joined to it
        text = ast.unparse(node)
    if carets:
        text = _carets_to_stars(text)
    return ast.unparse(_PowersToCalls(site).visit(parse(text)))
