"""Reads an exception: TVM's reason for it, and the place in the student's source where it arose.

`Site` is the subject of the rules that inspect source code. `Explanation` is what is shown in the
end.
"""

import ast
import linecache
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from traceback import walk_tb
from types import FrameType
from typing import Any

import tvm

from mlckit.core.display import Displayed, render
from mlckit.core.listing import excerpt_html
from mlckit.explanations import Mistake, Phase
from mlckit.explanations.syntax import (
    around,
    end_of,
    last_name,
    lines_of,
    nodes_under,
    one_line,
    position_of,
    start_of,
)
from mlckit.explanations.upgrade.source import Edit, Source
from mlckit.ir.records import Nest
from mlckit.text import parse

_TVMS_FOLDER = tvm.__file__.removesuffix("__init__.py")
MAX_LINES = 7
MAX_WIDTH = 300

_AFTER_THE_REASON = re.compile(
    r"\n(?:Error in pass|Note: The underlined|Access path|# from tvm| --> |Stack trace)"
)
# Patterns for text that only TVM's developers can read, each with its replacement.
_INTERNAL = (
    (r"^Traceback \(most recent call last\):|^\s*(File \".*\", line |\d+: (0x|tvm::)).*", ""),
    (r"^(\w*Error: |error: |\[[\d:]+\] \S+:\d+: )+", ""),
    (r"^Check failed: \((.*)\) is false:\s*$", r"One of TVM's own checks does not hold: \1"),
    (r"^Check failed: .*?( is false: | : )(\w*Error: )?", ""),
    (r"Mismatched type on argument .*`\. Expected (`.*`) but got", r"It expects \1, but gets"),
    (r"`Array<(.*?)>`", "a list"),
    (r"`(ir\.Expr|PrimExpr)`", "a number or an expression"),
    (r"`ir\.PrimType`", "a dtype"),
    (r"`(ffi\.Small)?[Ss]tr(ing)?`", "a string"),
    (r"`(ffi\.)?Array\[.*\]`", "a list of other things"),
    (r"`ffi\.Array`", "a list"),
    (r"`ffi\.Tensor`", "an array"),
    (r"T\.((?:u?int|b?float)\d+)\b(?!\()", r"\1"),
    (r'ir\.Op\(.*? name="relax\.([\w.]+)".*?support_level=\d+\)', r"R.\1"),
    (r"T\.int(?:32|64)\((-?\d+)\)", r"\1"),
    (r"R\.shape\((\[.*?\])\)", r"\1"),
    (r'I\.GlobalVar\("(\w+)"\)', r"\1"),
    (r'metadata\["\w+\.(\w+)"\]\[\d+\]', r"\1"),
    (r"# Metadata omitted\..*? to show it\.|TIR is ill-formed: | at <root>\S*|<root>\S*", ""),
    (r"(s_tir|tirx)\.For#\d+", "(a loop)"),
    (r"(s_tir|tirx)\.\w+#\d+", "(a block)"),
    (r"(?<=\.)  +", " "),
)


Span = tuple[tuple[int, int], tuple[int, int]]  # the line and column of each end

UNKNOWN: Any = object()
UNREADABLE = "TVMScript cannot read this program."
# Evaluating these nodes again has no side effects. A call might have, so none is repeated.
_PURE_NODES = (
    ast.Name,
    ast.Attribute,
    ast.Constant,
    ast.Tuple,
    ast.List,
    ast.Subscript,
    ast.BinOp,
    ast.UnaryOp,
    ast.operator,
    ast.unaryop,
    ast.expr_context,
)


class _QuotedLine(str):
    """A line of an explanation that quotes the student's code."""


@dataclass(frozen=True, repr=False)
class Explanation(Displayed):
    """A few lines that say what was attempted, why TVM refused it, and what to try."""

    lines: tuple[str, ...]
    nest: Nest | None = None
    marked: frozenset[str] = frozenset()  # the ids of the rows that it is about
    full: str = ""  # the traceback, with TVM's own message
    understood: bool = True  # otherwise it only quotes TVM's reason
    has_headline: bool = True  # otherwise the first line says nothing about this error

    @property
    def quotes_a_line(self) -> bool:
        """Whether it already shows the line of the student's code at which the error arose."""
        return any(isinstance(line, _QuotedLine) for line in self.lines)

    @property
    def text(self) -> str:
        lines = [line for line in self.lines if line][:MAX_LINES]
        return "\n".join(
            line if len(line) <= MAX_WIDTH else f"{line[:MAX_WIDTH]}…" for line in lines
        )

    def as_html(self) -> str:
        headline, *lines = self.text.split("\n")
        return explanation_html(self, headline, lines)

    def as_text(self) -> str:
        return self.text


def raw_reason(error: BaseException) -> str:
    """Return TVM's reason for an error, without the dump of the program that precedes it."""
    text = _AFTER_THE_REASON.split(str(error).rpartition("Error message: ")[2])[0]
    return text.rpartition("\nTraceback: ")[2]


def plain_lines(text: str) -> list[str]:
    """Split TVM's message into lines, without C++ traces, prefixes or dumps of objects."""
    lines = text.splitlines()
    for pattern, instead in _INTERNAL:
        lines = [re.sub(pattern, instead, line) for line in lines]
    return [line.strip() for line in lines if line.strip()]


def reason_lines(error: BaseException) -> list[str]:
    """Return TVM's reason for an error as readable lines."""
    return plain_lines(raw_reason(error))


def frames(error: BaseException) -> list[FrameType]:
    """Return the frames of an error's traceback, outermost first."""
    return [frame for frame, _ in walk_tb(error.__traceback__)]


def package_of(frame: FrameType) -> str:
    """Return the name of a frame's top-level package. TVM's C++ and parser count as "tvm"."""
    file = frame.f_code.co_filename  # a frame that TVM rebuilds has no module
    if re.search(r"\.(cc|h|pxi)$|^<(ast|unknown)>$", file) or file.startswith(_TVMS_FOLDER):
        return "tvm"
    return _top_package(frame.f_globals.get("__name__", ""))


def _top_package(module: object) -> str:
    package = str(module).partition(".")[0]
    return "tvm" if package == "tvm_ffi" else package


def is_library_frame(frame: FrameType) -> bool:
    """Return whether a frame belongs to a library, and not to the student's code."""
    package = package_of(frame)
    return package in ("tvm", "mlckit", "numpy", "") or package in sys.stdlib_module_names


class Site:
    """The place in the student's source where an error arose, and the values of the names there.

    `node` is the smallest piece of syntax that TVM or Python blames. `sizes` names the
    integers in the student's innermost Python frame, and `names` holds every name in scope.
    """

    def __init__(self, error: Exception) -> None:
        stack = frames(error)
        depth = max(n for n, frame in enumerate(stack) if not is_library_frame(frame))
        own = stack[depth]
        # The local variables of TVM's frames, by function name. The innermost frame wins.
        self.inside = {f.f_code.co_name: f.f_locals for f in stack if package_of(f) == "tvm"}
        self.error = error
        self.message = str(error).partition("\n --> ")[0]
        parameters_first = dict.fromkeys(own.f_code.co_varnames) | dict(own.f_locals)
        self.sizes = [name for name, value in parameters_first.items() if isinstance(value, int)]
        self.parsed = None  # set if only TVMScript's final well-formedness check failed
        self.is_placed = True
        report = self.inside.get("report_error", {})
        self.in_script = bool(report)
        if report:
            self.phase = Phase.SCRIPT
            source = report["self"].diag.source
            self.file = source.source_name
            text = source.full_source
            entry = next(f.f_locals for f in stack if {"extra_vars", "source"} <= {*f.f_locals})
            tables = [f.f_locals["var_values"] for f in stack if "var_values" in f.f_locals]
            self.names = {**entry["extra_vars"], **(tables[-1] if tables else {})}
            self.parsed = entry.get("ret")
            self.is_placed = getattr(report["node"], "lineno", None) is not None
            line, column, end_line, end_column = source.location(report["node"])
            start = line, column - 1
            end = end_line, end_column - 1
        else:
            self.phase = Phase.COMPUTE if "compute" in self.inside else Phase.PYTHON
            self.file = own.f_code.co_filename
            text = ""
            self.names = {**own.f_globals, **own.f_locals}
            start, end = _span_of_frame(error.__traceback__, depth)
        self.source = Source("".join(linecache.getlines(self.file)) or text)
        if self.is_placed:
            spans = {n: position_of(n) for n in self.source.nodes if hasattr(n, "lineno")}
            self.node = [n for n, (first, last) in spans.items() if first <= start and end <= last][
                -1
            ]
        else:  # TVM blames the whole function, or the whole module
            definitions = nodes_under(self.source.tree, ast.FunctionDef, ast.ClassDef)
            self.node = next(node for node in definitions if node.lineno >= start[0])
        self.statement = around(self.node, ast.stmt)[0]

    @property
    def dialect(self) -> str:
        """The usual alias of the module that the failing code is written with: T, R or te."""
        if not self.in_script:
            return "te"
        functions = around(self.node, ast.FunctionDef)
        decorators = [last_name(d) for function in functions[:1] for d in function.decorator_list]
        return "R" if "function" in decorators else "T"

    def value(self, node: ast.AST) -> Any:
        """Evaluate an expression that has no side effects. Return UNKNOWN for any other."""
        if all(isinstance(part, _PURE_NODES) for part in ast.walk(node)):
            with suppress(Exception):
                return eval(ast.unparse(node), dict(self.names))
        return UNKNOWN

    def _quote(self, node: ast.AST, edits: Mapping[ast.AST, str]) -> str:
        """Return the whole lines of a node, without its indented body, with the edits applied."""
        lines = lines_of(node)
        edited, _ = self.source.edited(
            [Edit(start_of(old), end_of(old), new) for old, new in edits.items()],
            self.source.line_start(lines.start),
            self.source.line_start(lines.stop),
        )
        return one_line(edited)

    def place(self, node: ast.AST) -> str:
        """Return the quoted source line of a node, or "" if TVM gave no position."""
        if node is self.node and not self.is_placed:
            return ""
        return _QuotedLine(f"At line {position_of(node)[0][0]}:  {self._quote(node, {})}")

    def explain(self, mistake: Mistake) -> Explanation:
        """Lay out a mistake with the student's line, and the corrected line if there are edits."""
        cause, advice, node, edits = mistake
        node = node or self.node
        place = self.place(node)
        opening = (UNREADABLE, place, cause) if self.in_script else (cause, place)
        replacements = {node: edits} if isinstance(edits, str) else edits
        fixed = f"Write:  {self._quote(node, replacements)}" if edits else ""
        return Explanation((*opening, advice, fixed), understood=bool(advice or edits))


def is_from_tvm(value: object) -> bool:
    """Return whether a value is one of TVM's modules, functions, classes or objects."""
    home = getattr(value, "__module__", None) or getattr(value, "__name__", "")
    return _top_package(home) == "tvm" or is_tvm_object(value)


def is_tvm_object(value: object) -> bool:
    """Return whether a value is an instance of one of TVM's classes."""
    return any(_top_package(kind.__module__) == "tvm" for kind in type(value).__mro__)


def explanation_html(found: Explanation, headline: str = "", lines: Sequence[str] = ()) -> str:
    """Render a headline and lines above the marked loop nest and TVM's full message."""
    nest = found.nest and excerpt_html(found.nest, dict.fromkeys(found.marked, "here"))
    return render("refusal.html", headline=headline, lines=lines, nest=nest, full=found.full)


def _span_of_frame(trace: Any, depth: int) -> Span:
    """Return the span of the expression that was running in a traceback's frame."""
    frame: Any = traceback.extract_tb(trace)[depth]
    if getattr(frame, "colno", None) is not None:
        return (frame.lineno, frame.colno), (frame.end_lineno, frame.end_colno)
    from executing import Source  # Python 3.10 gives only the line

    for _ in range(depth):
        trace = trace.tb_next
    if node := Source.executing(trace).node:
        return position_of(node)
    # If a single call starts on the line, that is the place.
    tree = parse("".join(linecache.getlines(frame.filename)))
    calls = [call for call in nodes_under(tree, ast.Call) if call.lineno == frame.lineno]
    statements = [node for node in nodes_under(tree, ast.stmt) if node.lineno <= frame.lineno]
    return position_of(calls[0] if len(calls) == 1 else statements[-1])
