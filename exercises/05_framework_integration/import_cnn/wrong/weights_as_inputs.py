# The weights stay parameters.
# Expected: signature
from tvm import relax


def import_cnn(model, shape):
    from torch import fx
    from tvm.relax.frontend.torch import from_fx

    mod = from_fx(fx.symbolic_trace(model), [(shape, "float32")], keep_params_as_input=True)
    mod = relax.transform.LegalizeOps()(mod)
    return relax.transform.FoldConstant()(mod)
