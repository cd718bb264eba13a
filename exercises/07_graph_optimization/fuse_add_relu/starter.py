import tvm
from tvm import relax


def fuse_add_relu(mod):
    add, relu = tvm.ir.Op.get("relax.add"), tvm.ir.Op.get("relax.nn.relu")

    @relax.expr_functor.mutator
    class Fuse(relax.PyExprMutator):
        def visit_call_(self, call):
            return self.visit_expr_post_order(call)  # TODO: match the pair, and call a new function

    fuse = Fuse(mod)
    main = relax.analysis.remove_all_unused(fuse.visit_expr(mod["main"]))
    fuse.builder_.update_func(mod.get_global_var("main"), main)
    return fuse.builder_.get()
