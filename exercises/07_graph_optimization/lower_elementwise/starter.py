import tvm
from tvm import relax, topi


def lower_elementwise(mod):
    @relax.expr_functor.mutator
    class Lower(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return call  # TODO: lower the four operators

    lower = Lower(mod)
    lower.builder_.update_func(mod.get_global_var("main"), lower.visit_expr(mod["main"]))
    return lower.builder_.get()
