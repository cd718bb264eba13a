import tvm
from tvm import relax


def cancel_transposes(mod):
    transpose = tvm.ir.Op.get("relax.permute_dims")

    @relax.expr_functor.mutator
    class Cancel(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return call  # TODO: bypass a pair that cancels

    main = Cancel(mod).visit_expr(mod["main"])
    return tvm.IRModule({"main": relax.analysis.remove_all_unused(main)})
