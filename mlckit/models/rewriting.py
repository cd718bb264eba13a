"""Tools for searching and rewriting the Relax graphs of a model."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from mlckit.ir.findings import Finding, KernelError
from mlckit.ir.nodes import Node, find, key, keys
from mlckit.ir.program import Module, graph_names

# Given the builder and an expression, a rule returns its replacement, or None to keep it.
Rule = Callable[[Any, Node], Node | None]


def find_in_graphs(model: Module, *kinds: type) -> list[Node]:
    """Return every node of these classes in a model's Relax functions."""
    return find([model[name] for name in graph_names(model)], *kinds)


def bindings_of(graph: Node) -> list[Node]:
    """Return a Relax function's own bindings in order, without those inside its branches."""
    return [binding for block in getattr(graph.body, "blocks", ()) for binding in block.bindings]


def rewrite(model: Module, rule: Rule) -> Module:
    """Apply a rule to each call and tuple item of a model's graphs, operands first."""

    @relax.expr_functor.mutator
    class Rewriter(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, expr: Node) -> Node:
            expr = self.builder_.normalize(self.visit_expr_post_order(expr))
            replacement = rule(self.builder_, expr)
            return expr if replacement is None else replacement

        visit_tuple_getitem_ = visit_call_

    rewriter = Rewriter(model)
    for name in graph_names(model):
        rewriter.builder_.update_func(model.get_global_var(name), rewriter.visit_expr(model[name]))
    return rewriter.builder_.get()


def require_operands_first(model: Module) -> None:
    """Raise KernelError if a graph uses a value that it has not computed yet.

    A hand-written pass can leave a graph like that, and TVM only notices much later.
    """
    for name in graph_names(model):
        graph = model[name]
        bindings = bindings_of(graph)
        uses = [(each.var, each.value) for each in bindings]
        uses.append((None, getattr(graph.body, "body", graph.body)))
        defined = keys(graph.params)
        for result, value in uses:
            if isinstance(value, relax.Function):  # it may call itself
                defined.add(key(result))
            for var in relax.analysis.free_vars(value):
                if key(var) not in defined and not isinstance(var.ty, tvm.ir.PrimType):
                    is_later = any(each.var.same_as(var) for each in bindings)
                    raise KernelError([_undefined(name, result, var, is_later)])
            if result is not None:
                defined.add(key(result))


def _undefined(graph: str, result: Node, operand: Node, is_later: bool) -> Finding:
    user = "the result" if result is None else f'"{result.name}"'
    needs = f'In {graph}, {user} needs "{operand.name}"'
    if is_later:
        advice = "Put each call after the calls whose results it reads."
        return Finding("error", f"{needs}, which is only computed later.", advice=advice)
    advice = "Keep the call that computes it, or replace its uses too."
    return Finding("error", f"{needs}, which nothing there computes.", advice=advice)
