# The new function applies the ReLU to an operand.
# Expected: wrong-result
import tvm
from tvm import relax


def fuse_add_relu(mod):
    add, relu = tvm.ir.Op.get("relax.add"), tvm.ir.Op.get("relax.nn.relu")
    users = relax.analysis.udchain(mod["main"].body.blocks[0])

    def fused_function(a, b):
        builder, params = relax.BlockBuilder(), [relax.Var("a", a.ty), relax.Var("b", b.ty)]
        with builder.function("add_relu", params, attrs={"Primitive": True}, private=True):
            with builder.dataflow():
                result = builder.emit_output(relax.op.add(relax.op.nn.relu(params[0]), params[1]))
            builder.emit_func_output(result)
        return builder.get()["add_relu"]

    @relax.expr_functor.mutator
    class Fuse(relax.PyExprMutator):
        def visit_call_(self, call):
            alone = call.op == relu and len(users.get(call.args[0], ())) == 1
            alone = alone and isinstance(call.args[0], relax.DataflowVar)  # not an output either
            call = self.visit_expr_post_order(call)
            inner = self.lookup_binding(call.args[0]) if alone else None
            if not isinstance(inner, relax.Call) or inner.op != add:
                return call
            function = self.builder_.add_func(fused_function(*inner.args), "add_relu")
            return relax.Call(function, inner.args)

    fuse = Fuse(mod)
    main = relax.analysis.remove_all_unused(fuse.visit_expr(mod["main"]))
    fuse.builder_.update_func(mod.get_global_var("main"), main)
    return fuse.builder_.get()
