"""Cuts cells into top-level statements, so that one that fails costs no more than itself."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

from mlckit.classroom.submission import Cell

_TIMED_CELL = re.compile(r"\A\s*%%(time|capture|prun)\b.*")
_TIMED_LINE = re.compile(r"^(\s*)%time +", re.MULTILINE)
_DEFINITION = re.compile(r"^(?=(?:def|class|import|from) |@)", re.MULTILINE)
_ONLY_REPORTS = {"bench", "check", "hint", "progress", "show", "steps"}


@dataclass(frozen=True)
class Statement:
    place: str
    code: str
    syntax_error: str = ""


def split(cells: Sequence[Cell]) -> list[Statement]:
    """Statements that merely check, time or display something are left out."""
    statements = [statement for cell in cells for statement in _statements(cell)]
    trees = [ast.parse("" if s.syntax_error else s.code) for s in statements]
    working = [tree for tree in trees if not _reports(tree)]
    used = {name for tree in working for name in _names(tree, ast.Load)}
    return [
        statement
        for statement, tree in zip(statements, trees, strict=True)
        if not _reports(tree) or _names(tree, ast.Store) & used
    ]


def _names(tree: ast.AST, context: type) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _reports(tree: ast.Module) -> bool:
    nodes = list(ast.walk(tree))
    defines = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
    if any(isinstance(node, defines) for node in nodes):
        return False
    calls = (node.func for node in nodes if isinstance(node, ast.Call))
    return any(isinstance(call, ast.Attribute) and call.attr in _ONLY_REPORTS for call in calls)


def _statements(cell: Cell) -> Iterator[Statement]:
    code = _TIMED_LINE.sub(r"\1", _TIMED_CELL.sub("#", cell.code))
    try:
        yield from _parse(cell.name, code, 0)
    except (SyntaxError, ValueError, RecursionError):
        # Save the definitions around the mistake.
        line, pending = 0, ""
        for piece in _DEFINITION.split(code):
            pending += piece
            if piece.startswith("@"):
                continue
            try:
                yield from _parse(cell.name, pending, line)
            except (SyntaxError, ValueError, RecursionError) as error:
                place = f"{cell.name}, line {line + (getattr(error, 'lineno', 1) or 1)}"
                yield Statement(place, pending, f"SyntaxError: {getattr(error, 'msg', error)}")
            line, pending = line + pending.count("\n"), ""


def _parse(name: str, code: str, first_line: int) -> list[Statement]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            tree = ast.parse(code)
        except SyntaxError:  # magics and shell commands become calls, which the runner ignores
            code = TransformerManager().transform_cell(code)
            tree = ast.parse(code)
    lines, statements = code.split("\n"), []
    for node in tree.body:
        if hasattr(node, "body"):  # whole lines, with any decorators: TVMScript reads the text
            start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            text = "\n".join(lines[start - 1 : node.end_lineno])
        else:
            start, text = node.lineno, ast.unparse(node)
        statements.append(Statement(f"{name}, line {first_line + start}", text + "\n"))
    return statements
