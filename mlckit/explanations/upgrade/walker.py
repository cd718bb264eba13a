"""Upgrades code by walking its syntax tree in order, tracking its names and collecting edits.

Edits can nest, so `upgrade` applies them in rounds until nothing changes.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mlckit.explanations.syntax import (
    around,
    dotted,
    end_of,
    literal,
    nodes_under,
    start_of,
    verbatim,
)
from mlckit.explanations.upgrade import (
    GONE,
    OTHER_KEYS,
    SUPPORT,
    Rename,
    forms,
    removed,
    renamed,
    rows,
)
from mlckit.explanations.upgrade import kernels as kernels  # for its rules
from mlckit.explanations.upgrade.source import (
    CUSTOMARY,
    EXECUTABLE,
    FOREIGN,
    RULES,
    TVM_VALUE,
    UNKNOWN,
    Context,
    Function,
    Leftover,
    Names,
    Source,
    Use,
    imports,
    is_tvm,
    members,
)

_MEMBERS = rows("member")
_KEYWORDS = rows("keyword")
_SCHEDULE_METHODS = ("get_loops", "split", "reorder", "fuse", "compute_inline", "vectorize", "bind")
_SCHEDULE_NAME = re.compile(r"(\w+_)?(sch|sched|schedule)(_\w+|\d*)")
_LIBRARY = re.compile(r"\b(imported_modules|imports|(rt_|dev_)?(lib|mod))\b")
_COMMON_ELSEWHERE = ("asnumpy", "shape_", "checked_type", "get_source")


_MAX_ROUNDS = 10  # edits inside edits


class Walker(Context):
    """Visits one piece of code, applies the table's renames, and runs the rewrite rules."""

    def run(self) -> None:
        for statement in self.source.tree.body:
            self.statement = statement
            self.visit(statement)
        # An older dotted name inside an IPython magic is reported, and never edited.
        for line, magic in self.source.magics.items():
            for root, rest in re.findall(r"(\w+)((?:\.\w+)+)", magic):
                base = renamed(self.names.meanings.get(root, CUSTOMARY.get(root, UNKNOWN)))[0]
                new, used = renamed(base + rest)
                if used:
                    advice = f"It is now {new}, but is in a magic."
                    self.leftovers.append(Leftover(line, root + rest, advice, used[-1]))

    def visit(self, node: ast.AST) -> None:
        """Upgrade a node and its children, and record the meanings of the names that it binds."""
        rules = RULES[type(node)]
        if isinstance(node, ast.Call):
            rules = RULES.get(self.path(node), {}) | rules
        for row, rewrite in rules.items():
            self.row = row
            rewrite(self, node)
        forms.upgrade_keys(self, node)
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Import() | ast.ImportFrom():
                self.upgrade_import(node)
            case ast.Attribute() if self.names.path(node):
                self.upgrade_path(node)
            case ast.Attribute(owner, ctx=ast.Load()):
                self.member(node)
                self.visit(owner)
            case ast.Call(callee) if self.names.is_tvm(callee):
                self.call(node)
                self.visit_all(children)
            case ast.Name(name, ast.Store()):
                self.names.meanings[name] = UNKNOWN
            case ast.Assign(_, value) | ast.AnnAssign(_, _, ast.expr() as value):
                self.assign(node, value, getattr(node, "targets", children[:1]))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda() | ast.ClassDef():
                self.define(node)
            case ast.Try() if branch := _for_this_version(node):
                self.visit_all([*branch, *node.orelse, *node.finalbody])
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                with self.names.inside(node):
                    self.visit_all(children)
            case _:
                self.visit_all(children)

    def assign(self, node: ast.AST, value: ast.expr, targets: list[ast.AST]) -> None:
        meaning = self.names.meaning(value)
        was_tvm = meaning == EXECUTABLE and TVM_VALUE in map(self.names.meaning, targets)
        if was_tvm and around(node, ast.If, ast.Try):
            meaning = TVM_VALUE  # another branch may have made it with tvm.build
        self.visit(value)
        self.visit_all(child for child in ast.iter_child_nodes(node) if child is not value)
        for name in filter(None, map(dotted, targets)):
            self.names.meanings[name] = meaning

    def define(self, node: Function | ast.ClassDef) -> None:
        names = self.names
        body = node.body if isinstance(node.body, list) else [node.body]
        self.visit_all(child for child in ast.iter_child_nodes(node) if child not in body)
        with names.inside(node):
            self.visit_all(body)
            gives = {names.origin(s.value) for s in nodes_under(node, ast.Return) if s.value}
        if isinstance(node, ast.ClassDef):
            inherits = any(map(names.is_tvm, node.bases + node.decorator_list))
            is_tvm_object = inherits and members(node).isdisjoint(_MEMBERS)
            names.meanings[node.name] = TVM_VALUE if is_tvm_object else FOREIGN
        elif not isinstance(node, ast.Lambda):
            names.meanings[node.name] = gives.pop() if len(gives) == 1 else UNKNOWN

    def visit_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.visit(node)

    def upgrade_import(self, node: ast.Import | ast.ImportFrom) -> None:
        """Upgrade an import but keep the names that it binds, so their uses stay valid."""
        moved: dict[str, list[str]] = defaultdict(list)  # the new aliases, by their module
        row = None
        for alias, path, name, meaning in imports(node):
            self.names.meanings[name] = meaning
            if node is self.statement:
                self.names.imported.add(name)
            new, used = renamed(path)
            row = used[-1] if used else row
            if gone := removed(path):
                self.leave(alias, gone, old=path)
            elif is_tvm(new):
                self.uses.append(Use(alias.lineno, -1, path, new.removesuffix(".*")))
            if path == "tvm.tir.*":
                self.leave(alias, used[0], "Schedule and a few more are now in tvm.s_tir.", path)
            if isinstance(node, ast.Import):
                moved[""].append(f"{new} as {name}" if alias.asname else new)
            else:
                module, _, leaf = new.rpartition(".")
                moved[module].append(f"{leaf} as {name}" if leaf != name or alias.asname else leaf)
        if not row:
            return
        if len(moved) > 1:
            return self.split_import(node, moved, row)
        module, texts = moved.popitem()
        for alias, text in zip(node.names, texts, strict=True):
            if text != ast.unparse(alias):
                self.replace(alias, text, row)
        if isinstance(node, ast.ImportFrom):
            head = start_of(node), start_of(node.names[0])
            self.splice(*head, self.source.between(*head).replace(str(node.module), module, 1), row)

    def split_import(self, node: ast.stmt, moved: dict[str, list[str]], row: Rename) -> None:
        """Replace one import by several, because its names now live in different modules."""
        lines = [f"from {module} import {', '.join(texts)}" for module, texts in moved.items()]
        before = self.source.between(self.source.line_start(node.lineno), start_of(node))
        if before.strip():  # after `try:` or `;` on one line
            self.replace(node, "; ".join(lines), row)
        else:
            comments = re.findall(r"#[^\r\n]*", verbatim(node))
            self.replace(node, (self.source.newline + before).join(comments + lines), row)

    def upgrade_path(self, node: ast.Attribute) -> None:
        """Rename a dotted path such as `tvm.tir.Schedule`, or report that it was removed."""
        if self.names.is_patched(node):
            return
        root, _, rest = dotted(node).partition(".")
        path = self.names.path(node)
        base = renamed(self.names.meanings[root])[0]
        new, used = renamed(path)
        start = start_of(node)
        if gone := removed(path):
            if not removed(base) and not any(edit.start <= start < edit.end for edit in self.edits):
                self.leave(node, gone)
        elif is_tvm(new):
            self.uses.append(Use(node.lineno, start, verbatim(node), new, base))
        if used and new != f"{base}.{rest}":
            text = root + new.removeprefix(base) if new.startswith(f"{base}.") else self.spell(new)
            self.replace(node, text, used[-1])

    def member(self, node: ast.Attribute) -> None:
        """Rename an attribute such as `.get_block` if its object is TVM's, or report the doubt."""
        if not (row := _MEMBERS.get(node.attr)):
            return self.check_member(node)
        meaning = self.names.meaning(node.value)
        if is_tvm(meaning) or (meaning == UNKNOWN and self.looks_like_tvm(node)):
            self.splice(end_of(node) - len(node.attr), end_of(node), row.new, row)
        elif meaning == UNKNOWN and node.attr not in self.names.own and self.uses_tvm():
            self.leave(node, row, f"If this object is TVM's, write .{row.new}.")

    def looks_like_tvm(self, node: ast.Attribute) -> bool:
        """Judge whether a renamed attribute is TVM's, when its object's origin is unknown."""
        is_own = node.attr in self.names.own
        if node.attr == "get_block":
            owner = dotted(node.value)
            is_named_so = _SCHEDULE_NAME.fullmatch(owner.rpartition(".")[2]) and not is_own
            is_used_so = (f"{owner}.{name}" in self.names.called for name in _SCHEDULE_METHODS)
            return bool(is_named_so) or any(is_used_so)
        if is_own or not self.uses_tvm():
            return False
        if node.attr == "get_source" and _LIBRARY.search(verbatim(node.value)):
            return True
        is_in_a_call = any(self.names.is_tvm(call.func) for call in around(node, ast.Call))
        return is_in_a_call or node.attr not in _COMMON_ELSEWHERE

    def check_member(self, node: ast.Attribute) -> None:
        """Report a removed attribute of a TVM object, or record its use for checking."""
        if node.attr in self.names.own or not self.names.is_tvm(node.value):
            return
        if gone := GONE.get(f".{node.attr}"):
            self.leave(node, gone)
        elif maker := self.maker(node.value):
            use = Use(node.lineno, end_of(node) - 1, verbatim(node), maker, member=node.attr)
            self.uses.append(use)

    def maker(self, node: ast.expr) -> str:
        """Return the path of the one function or class whose call produced a value, or ""."""
        makers = {
            self.path(v) if isinstance(v, ast.Call) else "" for v in self.names.values_of(node)
        }
        return makers.pop() if len(makers) == 1 else ""

    def call(self, node: ast.Call) -> None:
        """Rename the keyword arguments of a call to TVM, and report removed operator names."""
        path = self.path(node)
        if path == "tvm.ir.Op.get" and node.args:
            text = f'"{literal(node.args[0])}"'
            if gone := OTHER_KEYS if text.startswith('"tir.') else GONE.get(text):
                self.leave(node, gone, old=text)
        member = ""
        if not path and isinstance(node.func, ast.Attribute):
            path = self.maker(node.func.value)
            member = node.func.attr
        for keyword in node.keywords:
            start = start_of(keyword)
            name = keyword.arg or ""
            if row := _KEYWORDS.get(name):
                self.splice(start, start + len(name), row.new, row)
            elif path.endswith(".tune_tir") and name == "task_name":
                self.leave(keyword, GONE["task_name="], old="task_name=")
            elif path and name and not self.names.is_patched(node.func):
                text = f"{verbatim(node.func)}({name}=)"
                self.uses.append(Use(keyword.lineno, start, text, path, "", member, name))


@dataclass(frozen=True)
class Change:
    """One edit that the upgrade made, for the report."""

    line: int
    old: str
    new: str
    row: Rename

    def __str__(self) -> str:
        """Say what changed, quoting the code if it is short and the table otherwise."""
        row = self.row
        is_word = row.kind != "form" or row.name == "target_string"
        is_import = row.kind == "path" and (" as " in self.new or self.old.startswith("from "))
        shown = self if is_word and not is_import and "\n" not in self.old + self.new else row
        return f"{shown.old} is now {shown.new}" + (f" ({row.silent})" if row.silent else "")


@dataclass
class Upgraded:
    """The new text of one piece of code, with what was changed and what is left to do."""

    code: str
    changes: list[Change] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)  # to be looked up in the installed TVM


def upgrade(
    pieces: Sequence[str], known: dict[str, str] | None = None, silent_too: bool = True
) -> list[Upgraded]:
    """Upgrade the pieces of one document together, since they share their imports.

    `known` gives the meanings of names that are defined elsewhere. With `silent_too` False, older
    spellings that raise no error are left as they are.
    """
    results = [Upgraded(code) for code in pieces]
    for number in range(_MAX_ROUNDS):
        sources = [(result, source) for result in results if (source := _parse(result))]
        names = Names([node for _, source in sources for node in source.nodes], known or {})
        any_edit = False
        for result, source in sources:
            walker = Walker(source, names)
            try:
                walker.run()
            except RecursionError:
                result.leftovers = [Leftover(1, "This code", "It is nested too deeply to read.")]
                continue
            wanted = [e for e in walker.edits if silent_too or not e.row.silent]
            result.code, made = source.edited(wanted, 0, len(source.data))
            if number == 0:
                result.leftovers += walker.leftovers
                # A use that a rule rewrites is dropped. A renamed one stays: its tail may be gone.
                spans = [range(e.start, e.end) for e in walker.edits if e.row.kind == "form"]
                result.uses = [use for use in walker.uses if all(use.start not in s for s in spans)]
            for start, end, new, row in made:
                any_edit = True
                if row is not SUPPORT:
                    old = source.between(start, end)
                    result.changes.append(Change(source.line_of(start), old, new, row))
        if not any_edit:
            break
    return results


def _for_this_version(node: ast.Try) -> list[ast.stmt]:
    """Return the branch for the current TVM, if a `try` imports from several versions."""
    branches = [node.body, *(handler.body for handler in node.handlers)]
    imported = [
        {name: path for line in branch for _, path, name, _ in imports(line) if is_tvm(path)}
        for branch in branches
    ]
    for branch, own in zip(branches, imported, strict=True):
        is_shared = any(own.keys() & other.keys() for other in imported if other is not own)
        if is_shared and not any(renamed(path)[1] or removed(path) for path in own.values()):
            return branch
    return []


def _parse(result: Upgraded) -> Source | None:
    """Parse a piece of code, or record its syntax error as a leftover and return None."""
    try:
        return Source(result.code)
    except SyntaxError as error:
        problem = f"Fix it, and upgrade again: {error.msg}."
        result.leftovers = [Leftover(error.lineno or 1, "A syntax error", problem)]
        return None
