"""A power that is written with `**` or `^`. TVM's expressions have a function for it instead."""

import ast
import re

from mlckit import syntax
from mlckit.errors.kernels import in_a_kernel
from mlckit.errors.site import Mistake, Site, is_tvms

_FUNCTIONS = {"T": "T.pow", "te": "te.power", "R": "R.power"}
_NO_OPERATOR = "TVM's expressions have no `**`."


def double_star(site: Site) -> Mistake | None:
    """`x ** 2`, or `2 ** step`, which in a kernel is nearly always a distance between elements."""
    node = _failed_operation(site, ast.Pow)
    if not node or "** or pow()" not in site.message or site.dialect == "R":
        return None
    if isinstance(node, ast.BinOp) and site.text(node.left) == "2" and in_a_kernel(site):
        shift = ast.unparse(ast.BinOp(ast.Constant(1), ast.LShift(), node.right))
        if isinstance(site.parents[node], ast.BinOp):
            shift = f"({shift})"
        advice = "For a whole power of 2, shift a 1. For floats there is T.pow."
        return Mistake(node, _NO_OPERATOR, advice, {node: shift})
    if not (site.in_script or site.in_compute):
        return None
    return Mistake(node, _NO_OPERATOR, "Call its function.", {node: _with_calls(site, node)})


def caret(site: Site) -> Mistake | None:
    """`x ^ 2` on floats. On integers it is a valid XOR, and raises no error."""
    node = _failed_operation(site, ast.BitXor)
    if not node or not re.search(r"\^ operator|unsupported operand type\(s\) for \^", site.message):
        return None
    cause = "`^` is not a power. It is bitwise XOR, which takes only integers."
    if not (site.in_script or site.in_compute):
        if not (isinstance(node, ast.BinOp) and is_tvms(site.value(node.left))):
            return None
        advice = "For a power, use te.power inside te.compute, or relax.op.power in a graph."
        return Mistake(node, cause, advice)
    # `^` binds more loosely than `+`, so `a^2 + b^2` has to be parsed again as a whole.
    whole: ast.AST = node
    while isinstance(site.parents[whole], ast.BinOp | ast.UnaryOp):
        whole = site.parents[whole]
    advice = f"For a power, use {_FUNCTIONS[site.dialect]}, or `**` between two Python numbers."
    return Mistake(whole, cause, advice, {whole: _with_calls(site, whole, carets=True)})


def _failed_operation(site: Site, operator: type[ast.operator]) -> ast.AST | None:
    """The failed `a ** b` or `a **= b`, for example. For the second, TVM blames its target."""
    node = site.node
    if isinstance(site.statement, ast.AugAssign) and node is site.statement.target:
        node = site.statement
    is_operation = isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, operator)
    return node if is_operation else None


def _with_calls(site: Site, node: ast.AST, carets: bool = False) -> str:
    """The node's text, with a call in place of each power."""
    text = site.text(node)
    if isinstance(node, ast.AugAssign):
        target = site.text(node.target)
        return f"{target} = {_FUNCTIONS[site.dialect]}({target}, {site.text(node.value)})"
    if "#" in text:  # a comment would swallow the lines that were joined to it
        text = ast.unparse(node)
    if carets:
        text = _carets_to_stars(text)
    return ast.unparse(_PowersToCalls(site).visit(syntax.parse(text)))


def _carets_to_stars(text: str) -> str:
    """Replace each `^` outside square brackets. One in an index is a real XOR."""
    depth = 0
    pieces = []
    for character in text:
        depth += {"[": 1, "]": -1}.get(character, 0)
        pieces.append("**" if character == "^" and depth == 0 else character)
    return "".join(pieces)


class _PowersToCalls(ast.NodeTransformer):
    def __init__(self, site: Site) -> None:
        self.site = site

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if self._is_number(node):
            return node
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        function = ast.Name(_FUNCTIONS[self.site.dialect])
        return ast.Call(function, [self._operand(node.left), self._operand(node.right)], [])

    def _operand(self, node: ast.expr) -> ast.expr:
        if self.site.dialect == "R" and self._is_number(node):
            return ast.Name(f'R.const({ast.unparse(node)}, "float32")')
        return node

    def _is_number(self, node: ast.expr) -> bool:
        return isinstance(self.site.value(node), int | float)
