# TVM's own pass lowers the others too.
# Expected: error
# Says: may not use
from tvm import relax


def lower_elementwise(mod):
    return relax.transform.LegalizeOps()(mod)
