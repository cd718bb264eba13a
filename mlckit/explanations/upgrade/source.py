"""The model of the code being upgraded: its text, its syntax tree, and what its names refer to.

An edit replaces a range of bytes and touches nothing else, so comments and layout survive.
`Context` is the interface through which a rewrite rule inspects the code and records its edits.
"""

import ast
import re
import warnings
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from mlckit.explanations.syntax import (
    callee_of,
    dotted,
    end_of,
    header_nodes,
    is_stored,
    nodes_under,
    start_of,
    verbatim,
)
from mlckit.explanations.upgrade import SUPPORT, Rename, renamed
from mlckit.text import parse

# A line for IPython, such as `%time f()`, `files = !ls` or `np.add?`. The group is its indent.
MAGIC_LINE = re.compile(r"^([ \t]*)(?:(?:\w[\w, ]*= *)?[%!?].*|[\w.*]+\?+[ \t\r]*)$", re.MULTILINE)
_PYTHON_CELL = re.compile(r"\s*%%(?:time|timeit|capture|prun|python3?|(?:write)?file .*\.py)\b.*")
_MAX_MAGICS = 500
_FILE = "<upgrade>"


# The meaning of a name is the dotted path that it refers to, or one of these markers.
TVM_VALUE = "<from TVM>"
EXECUTABLE = "<executable>"
FOREIGN = "<not TVM>"
UNKNOWN = "<unknown>"

# The usual meanings of names, for a fragment of code that shows no imports.
CUSTOMARY = {
    "tvm": "tvm",
    "T": "tvm.script.tirx",
    "R": "tvm.script.relax",
    "I": "tvm.script.ir",
    "te": "tvm.te",
    "relax": "tvm.relax",
    "topi": "tvm.topi",
    "mk": "mlckit",
    "ms": "tvm.s_tir.meta_schedule",
}
_COMPILERS = ("tvm.compile", "tvm.relax.vm.build", "tvm.relax.build")
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


T = "tvm.script.tirx"
R = "tvm.script.relax"
RELAX = "tvm.relax"
warnings.filterwarnings("ignore", module=_FILE)


class Edit(NamedTuple):
    """A replacement of the bytes from `start` to `end`, with the table row that it comes from."""

    start: int  # in bytes, as Python's tree counts columns
    end: int
    text: str
    row: Rename = SUPPORT


class Source:
    """A piece of code with its syntax tree. The constructor raises SyntaxError."""

    def __init__(self, code: str) -> None:
        self.data = code.encode(errors="surrogatepass")
        self._lines = self.data.splitlines(keepends=True)
        self._starts = [0, *accumulate(map(len, self._lines))]
        self.newline = "\r\n" if b"\r\n" in self.data else "\n"
        self.magics: dict[int, str] = {}  # by line
        self.indent = ""  # of a fragment that is indented as a whole
        self.tree = self._parse(code)
        self.nodes: list[ast.AST] = [self.tree]
        for node in self.nodes:
            # Python shares the nodes that have no content, such as operators, among all trees.
            for child in filter(vars, ast.iter_child_nodes(node)):
                vars(child).update(parent=node, source=self)
                self.nodes.append(child)

    def _parse(self, code: str) -> ast.Module:
        """Parse the code, with `pass` in place of each IPython magic.

        A line counts as a magic only if Python rejects it. IPython's own transformer does not serve
        here, because it moves and joins lines, and edits need the original positions.
        """
        lines = [line.decode(errors="surrogatepass") for line in self._lines]
        if code.lstrip().startswith("%%") and not _PYTHON_CELL.match(code):
            return parse("")
        first = next((line for line in lines if line.strip()[:1] not in ("", "#")), "")
        self.indent = first[: len(first) - len(first.lstrip(" \t"))]
        opening = "if 1:\n" if self.indent else ""
        while True:
            try:
                tree = parse(opening + "".join(lines), _FILE)
            except SyntaxError as error:
                number = error.lineno = (error.lineno or 1) - bool(opening)
                magic = MAGIC_LINE.match(lines[number - 1]) if 0 < number <= len(lines) else None
                if not magic or len(self.magics) > _MAX_MAGICS:
                    raise
                self.magics[number] = magic[0]
                lines[number - 1] = f"{magic[1]}pass\n"
                last = magic[0]
                while last.rstrip().endswith("\\") and number < len(lines):
                    last = lines[number]
                    lines[number] = "\n"
                    number += 1
            except (ValueError, RecursionError, MemoryError) as error:
                raise SyntaxError(str(error) or "too deeply nested") from error
            else:
                if opening:
                    tree.body[:1] = vars(ast.increment_lineno(tree, -1).body[0])["body"]
                return tree

    def between(self, start: int, end: int) -> str:
        return self.data[start:end].decode(errors="surrogatepass")

    def line_start(self, line: int) -> int:
        return self._starts[line - 1]

    def line_of(self, offset: int) -> int:
        return len(self.data[: offset + 1].splitlines())

    def edited(self, edits: list[Edit], start: int, end: int) -> tuple[str, list[Edit]]:
        """Return the edited text from `start` to `end`, and the edits applied.

        An edit that overlaps an earlier one is skipped.
        """
        pieces = []
        applied = []
        for edit in sorted(edits, key=lambda e: (e.start, e.start != e.end, -e.end)):
            if edit.start >= start:
                pieces += [self.between(start, edit.start), edit.text]
                start = edit.end
                applied.append(edit)
        return "".join([*pieces, self.between(start, end)]), applied


def is_tvm(meaning: str) -> bool:
    """Return whether a meaning is a path in TVM or the kit, or a value that came from them."""
    return meaning.split(".")[0] in (TVM_VALUE, EXECUTABLE, "tvm", "tvm_ffi", "mlckit")


def imports(node: ast.AST) -> Iterator[tuple[ast.alias, str, str, str]]:
    """Yield each alias of an import, the path imported, the name bound, and that name's path.

    Any other node yields nothing.
    """
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            path = f"{'.' * node.level}{node.module or ''}.{alias.name}"
            yield alias, path, alias.asname or alias.name, path
    elif isinstance(node, ast.Import):
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            yield alias, alias.name, name, alias.name if alias.asname else name


class Names:
    """Tracks what each name in a document refers to, as the walker moves through its scopes."""

    def __init__(self, nodes: list[ast.AST], known: dict[str, str]) -> None:
        self._times_bound = Counter(_bound_by(nodes))
        self.bound = {*self._times_bound, *known}
        self.patched = set[str]()  # the dotted names that the program assigns
        self.own = set[str]()  # the attributes that it defines itself, which are never renamed
        self.called = set[str]()  # the dotted names that it calls
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        meanings = dict(known)
        everywhere: dict[str, str] = {}  # a function may use an import that stands further down
        for node in nodes:
            match node:
                case ast.Attribute(ctx=ast.Store()):
                    self.patched.add(dotted(node))
                    self.own.add(node.attr)
                case ast.FunctionDef(name):
                    self.own.add(name)
                case ast.ClassDef():
                    self.own |= members(node)
                case ast.Assign([ast.Name(name), *_], value):
                    self._values[name].append(value)
                case ast.Call(callee):
                    self.called.add(dotted(callee))
                case ast.Name(name) if name in CUSTOMARY and name not in self.bound:
                    meanings[name] = CUSTOMARY[name]
            for _, _, name, path in imports(node):
                everywhere.setdefault(name, path)
        self.meanings = ChainMap(meanings, everywhere)
        self.imported = set(known)  # at the top level, so far

    @contextmanager
    def inside(self, scope: ast.AST) -> Iterator[None]:
        """Enter a function, class or comprehension, whose local names hide the outer ones."""
        nodes = [] if isinstance(scope, ast.ClassDef) else _own_nodes(scope)
        local = dict.fromkeys(_bound_by(nodes), UNKNOWN)
        for node in nodes:
            if isinstance(node, ast.arg) and node.annotation:
                local[node.arg] = self.origin(node.annotation)
        self.meanings = self.meanings.new_child(local)
        try:
            yield
        finally:
            self.meanings = self.meanings.parents

    def values_of(self, node: ast.expr) -> list[ast.expr]:
        """Return every value assigned to a name that is bound in no other way, else `[node]`."""
        values = self._values[dotted(node)]
        return values if values and len(values) == self._times_bound[dotted(node)] else [node]

    def is_patched(self, node: ast.AST) -> bool:
        """Return whether the program assigns this dotted name, as in `tvm.tir = tvm.s_tir`."""
        if not (isinstance(node, ast.Attribute) and dotted(node)):
            return False
        return dotted(node) in self.patched or self.is_patched(node.value)

    def path(self, node: ast.AST) -> str:
        """Return the dotted path that an expression refers to, as it is spelled, or ""."""
        first, dot, rest = dotted(node).partition(".")
        root = self.meanings.get(first, UNKNOWN)
        return "" if root.startswith("<") else root + dot + rest

    def meaning(self, node: ast.AST) -> str:
        """Return an expression's dotted path, or a marker for where its value came from."""
        if known := self.path(node) or self.meanings.get(dotted(node)):
            return known
        match node:
            case ast.Call(callee) if self.path(callee) in _COMPILERS:
                return EXECUTABLE
            case ast.Call(inner) | ast.Attribute(inner) | ast.Subscript(inner):
                return self.origin(inner)
        return UNKNOWN

    def origin(self, node: ast.AST) -> str:
        """Return the marker for a value that is derived from this expression."""
        meaning = self.meaning(node)
        if is_tvm(meaning):
            return TVM_VALUE
        general = meaning.split(".")[0] in (UNKNOWN, "typing", "copy", "collections", "functools")
        return UNKNOWN if general else FOREIGN

    def is_tvm(self, node: ast.AST) -> bool:
        return is_tvm(self.meaning(node))


def members(kind: ast.ClassDef) -> set[str]:
    """Return the names of the methods and attributes that a class defines."""
    stored = {node.attr for node in nodes_under(kind, ast.Attribute) if is_stored(node)}
    return stored.union(_bound_by(_own_nodes(kind)))


@dataclass(frozen=True)
class Leftover:
    """An older spelling that has to be rewritten by hand."""

    line: int
    old: str
    advice: str
    row: Rename = SUPPORT


@dataclass(frozen=True)
class Use:
    """A use of one of TVM's names, which is later looked up in the installed TVM."""

    line: int
    start: int
    text: str
    path: str  # today's name
    through: str = ""  # the import that it is reached by
    member: str = ""  # of the object that calling `path` gives
    keyword: str = ""  # an argument that it is called with


class Context:
    """The walker's position in the code, and the edits and leftovers collected so far."""

    def __init__(self, source: Source, names: Names) -> None:
        self.source = source
        self.names = names
        self.edits: list[Edit] = []
        self.leftovers: list[Leftover] = []
        self.uses: list[Use] = []
        self.row = SUPPORT  # of the rule that is running
        self.statement: ast.stmt = ast.Pass()  # the top-level one

    def path(self, node: ast.AST) -> str:
        """Return the current TVM's dotted path for a name or a call's function, or ""."""
        return renamed(self.names.path(callee_of(node)))[0]

    def replace(self, node: ast.AST, text: str, row: Rename | None = None) -> None:
        self.splice(start_of(node), end_of(node), text, row)

    def insert(self, offset: int, text: str, row: Rename | None = None) -> None:
        self.splice(offset, offset, text, row)

    def splice(self, start: int, end: int, text: str, row: Rename | None = None) -> None:
        """Replace a range of bytes. The edit is reported under `row`, or else the rule's own."""
        if self.source.between(start, end) != text:
            self.edits.append(Edit(start, end, text, row or self.row))

    def leave(self, node: Any, row: Rename, advice: str = "", old: str = "") -> None:
        """Report an older spelling that cannot be rewritten automatically.

        By default, the report quotes the node and gives the row's advice.
        """
        self.leftovers.append(Leftover(node.lineno, old or verbatim(node), advice or row.new, row))

    def spell(self, path: str) -> str:
        """Return a path spelled through the closest import in scope, adding an import if needed."""
        in_scope = ChainMap(*self.names.meanings.maps[:-1])  # not the imports further down
        known = {renamed(in_scope[name])[0]: name for name in in_scope if name.isidentifier()}
        if bases := [base for base in known if f"{path}.".startswith(f"{base}.")]:
            base = max(bases, key=len)
            return known[base] + path.removeprefix(base)
        top = path.partition(".")[0]
        if top not in self.names.imported:
            self.names.imported.add(top)
            first = min(node.lineno for node in header_nodes(self.statement, ast.stmt | ast.expr))
            line = f"{self.source.indent}import {top}{self.source.newline}"
            self.insert(self.source.line_start(first), line, SUPPORT)
        return path

    def uses_tvm(self) -> bool:
        return any(map(is_tvm, self.names.meanings.values()))


Rule = Callable[[Context, Any], None]
RULES: dict[type | str, dict[Rename, Rule]] = defaultdict(dict)


def rule(old: str, new: str, *patterns: type | str, **details: str) -> Callable[[Rule], Rule]:
    """Register a rewrite, with the fields of its row.

    It is given each node that one of the `patterns` matches. A pattern is a class of node, or the
    current dotted path of a function, which matches the calls of that function.
    """

    def register(function: Rule) -> Rule:
        for pattern in patterns:
            RULES[pattern][Rename("form", old, new, function.__name__, **details)] = function
        return function

    return register


def _bound_by(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names that some nodes bind."""
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ClassDef(name):
                yield name
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name
            case _:
                yield from (name for _, _, name, _ in imports(node))


def _own_nodes(scope: ast.AST) -> list[ast.AST]:
    """Return the nodes of a scope, without descending into the scopes nested in it."""
    nodes = list(ast.iter_child_nodes(scope))
    for node in nodes:
        if not isinstance(node, Function | ast.ClassDef | ast.ListComp | ast.GeneratorExp):
            nodes += ast.iter_child_nodes(node)
    return nodes
