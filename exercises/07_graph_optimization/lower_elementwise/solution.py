import tvm
from tvm import relax, topi


def lower_elementwise(mod):
    names = {"add": topi.add, "subtract": topi.subtract, "multiply": topi.multiply}
    names["nn.relu"] = topi.nn.relu
    rules = {tvm.ir.Op.get(f"relax.{name}"): compute for name, compute in names.items()}

    @relax.expr_functor.mutator
    class Lower(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return self.builder_.call_te(rules[call.op], *call.args) if call.op in rules else call

    lower = Lower(mod)
    lower.builder_.update_func(mod.get_global_var("main"), lower.visit_expr(mod["main"]))
    return lower.builder_.get()
