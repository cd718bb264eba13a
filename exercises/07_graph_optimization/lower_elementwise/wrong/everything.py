# TVM's own pass lowers the others too.
# Expected: requirement
from tvm import relax


def lower_elementwise(mod):
    return relax.transform.LegalizeOps()(mod)
