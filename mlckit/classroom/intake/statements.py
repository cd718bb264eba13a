"""Cuts cells into top-level statements, so that one that fails costs no more than itself."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

from mlckit.classroom.intake.cells import Cell

_TIMED_CELL = re.compile(r"\A\s*%%(time|capture|prun)\b.*")
_TIMED_LINE = re.compile(r"^([ \t]*(?:[\w, ]+= *)?)%time +", re.MULTILINE)
_WRITES_FILE = re.compile(
    r"\s*%%(?:writefile|file) +(-a +)?['\"]?([^'\"\n]+?)['\"]? *\n(.*)", re.DOTALL
)
_RUNS_FILE = re.compile(r"^([ \t]*)%run +(?:-\w +)*(?:\./)?(\w+)(?:\.py)? *$", re.MULTILINE)
_DEFINITION = re.compile(r"^(?=(?:def|class|import|from) |@)", re.MULTILINE)
FILE = "<submission>"
warnings.filterwarnings("ignore", module=FILE)  # a student's odd escapes are no news to us

_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Statement:
    place: str
    code: str
    syntax_error: str = ""


def split(cells: Sequence[Cell]) -> list[Statement]:
    return [statement for cell in cells for statement in _statements(cell)]


def _statements(cell: Cell) -> Iterator[Statement]:
    if written := _WRITES_FILE.fullmatch(cell.code):
        mode = "a" if written[1] else "w"
        yield Statement(
            cell.name, f"print({written[3]!r}, file=open({written[2]!r}, {mode!r}), flush=True)\n"
        )
        return
    code = _TIMED_LINE.sub(r"\1", _TIMED_CELL.sub("#", cell.code))
    code = _RUNS_FILE.sub(r"\1from \2 import *", code)
    try:
        yield from _parse(cell.name, code, 0)
    except _UNPARSABLE:
        # Save the definitions around the mistake.
        line, pending = 0, ""
        for piece in _DEFINITION.split(code):
            pending += piece
            if piece.startswith("@"):
                continue
            try:
                yield from _parse(cell.name, pending, line)
            except _UNPARSABLE as error:
                place = f"{cell.name}, line {line + (getattr(error, 'lineno', 1) or 1)}"
                yield Statement(place, pending, f"SyntaxError: {getattr(error, 'msg', error)}")
            line, pending = line + pending.count("\n"), ""


def _parse(name: str, code: str, first_line: int) -> list[Statement]:
    try:
        tree = ast.parse(code, FILE)
    except SyntaxError:  # magics and shell commands become calls, which the runner ignores
        code = TransformerManager().transform_cell(code)
        tree = ast.parse(code, FILE)
    lines, statements = code.split("\n"), []
    for node in tree.body:
        if hasattr(node, "body"):  # whole lines, with any decorators: TVMScript reads the text
            start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            text = "\n".join(lines[start - 1 : node.end_lineno])
        else:
            start, text = node.lineno, ast.unparse(node)
        statements.append(Statement(f"{name}, line {first_line + start}", text + "\n"))
    return statements
