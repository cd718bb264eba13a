"""Small tools for reading Python's syntax tree, which the rules and the upgrade share.

`upgrade.source.Source` links each node that it parses to its parent and to the source, so a node
alone is enough to find its text and what encloses it.
"""

import ast
from collections.abc import Iterator
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)


def parent_of(node: Any) -> Any:
    """Return the node that directly contains this one, or None for the root."""
    return getattr(node, "parent", None)


def around(node: ast.AST, *kinds: type[Node]) -> list[Node]:
    """Return `node` and its ancestors, innermost first, keeping only the given kinds."""
    outer = around(parent_of(node), *kinds) if parent_of(node) else []
    return [node, *outer] if isinstance(node, kinds) else outer


def nodes_under(root: ast.AST, *kinds: type[Node]) -> list[Node]:
    """Return the nodes of the given kinds under `root`, in source order."""
    return sorted((node for node in ast.walk(root) if isinstance(node, kinds)), key=position_of)


def names_under(*roots: ast.AST) -> set[str]:
    return {name.id for root in roots for name in nodes_under(root, ast.Name)}


def header_nodes(node: ast.AST, kind: Any = ast.AST) -> Iterator[Any]:
    """Yield the nodes of one kind in a statement or expression, but not in nested statements."""
    if isinstance(node, kind):
        yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from header_nodes(child, kind)


def position_of(node: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the line and the column of each end of a node."""
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


def lines_of(node: Any) -> range:
    """Return the numbers of a node's lines, without those of its indented body."""
    header = header_nodes(node, ast.expr | ast.arg) if hasattr(node, "body") else [node]
    return range(node.lineno, max([node.lineno, *(part.end_lineno for part in header)]) + 1)


def start_of(node: Any) -> int:
    """Return the byte offset at which a node starts."""
    return int(node.source.line_start(node.lineno) + node.col_offset)


def end_of(node: Any) -> int:
    return int(node.source.line_start(node.end_lineno) + node.end_col_offset)


def verbatim(node: Any) -> str:
    """Return a node's source text, exactly as it was written."""
    return str(node.source.between(start_of(node), end_of(node)))


def text_of(*nodes: ast.AST) -> str:
    """Return the source text of some nodes on one line, with commas between them."""
    return ", ".join(one_line(verbatim(node)) for node in nodes)


def one_line(text: str) -> str:
    return " ".join(map(str.strip, text.splitlines())).strip()


def callee_of(node: ast.AST) -> ast.AST:
    """Return `f` for either `f(x)` or `f`."""
    return getattr(node, "func", node)


def context_of(statement: ast.With) -> ast.expr:
    """Return the first expression after `with`."""
    return statement.items[0].context_expr


def last_name(node: ast.AST) -> str:
    """Return the last word of a dotted name or its call: `spatial` for `T.axis.spatial()`."""
    callee = callee_of(node)
    return getattr(callee, "attr", getattr(callee, "id", ""))


def dotted(node: ast.AST) -> str:
    """Return a dotted name such as `a.b.c`, or "" for any other expression."""
    tail = ""
    while isinstance(node, ast.Attribute):
        tail = f".{node.attr}{tail}"
        node = node.value
    return node.id + tail if isinstance(node, ast.Name) else ""


def parts(node: ast.expr) -> list[ast.expr]:
    """Return the elements of a tuple or list node. Any other node is its own single element."""
    return node.elts if isinstance(node, ast.Tuple | ast.List) else [node]


def arguments_of(call: ast.AST) -> list[ast.expr]:
    """Return a call's positional arguments. Any other node has none."""
    return call.args if isinstance(call, ast.Call) else []


def argument(call: ast.AST, position: int, name: str) -> ast.expr | None:
    """Return a call's argument, whether it is given by position or by keyword."""
    given = arguments_of(call)[position:]
    given += [keyword.value for keyword in getattr(call, "keywords", ()) if keyword.arg == name]
    return given[0] if given else None


def with_keyword(value: ast.expr) -> ast.expr | ast.keyword:
    """Return the whole of an argument: `name=value` if it is given by keyword."""
    return parent_of(value) if isinstance(parent_of(value), ast.keyword) else value


def literal(node: ast.AST | None) -> Any:
    """Return the value of a constant, or None for any other node."""
    return node.value if isinstance(node, ast.Constant) else None


def is_string(node: ast.AST | None) -> bool:
    return isinstance(literal(node), str)


def is_stored(node: ast.AST) -> bool:
    """Return whether a name, an attribute or a subscript is being assigned to."""
    return isinstance(getattr(node, "ctx", None), ast.Store)
