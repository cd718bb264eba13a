# The first transpose stays, unused.
# Expected: requirement
import tvm
from tvm import relax


def cancel_transposes(mod):
    transpose = tvm.ir.Op.get("relax.permute_dims")

    def axes_of(call):
        reversed_axes = range(call.ty.ndim)[::-1]
        return [int(axis) for axis in call.attrs.axes or reversed_axes]

    @relax.expr_functor.mutator
    class Cancel(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            if call.op != transpose:
                return call
            inner = self.lookup_binding(call.args[0])
            while isinstance(inner, relax.Var):  # a pair that was cancelled leaves another name
                inner = self.lookup_binding(inner)
            if not isinstance(inner, relax.Call) or inner.op != transpose:
                return call
            together = [axes_of(inner)[axis] for axis in axes_of(call)]
            return inner.args[0] if together == sorted(together) else call

    main = Cancel(mod).visit_expr(mod["main"])
    return tvm.IRModule({"main": main})
