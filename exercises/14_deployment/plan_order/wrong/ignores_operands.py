# It sorts the calls by size, so some come before the calls whose results they read.
# Expected: error
# Says: which is only computed later
import math

import tvm
from tvm import relax


def plan_order(mod):
    main = mod["main"]
    calls = list(main.body.blocks[0].bindings)
    number = {call.var: n for n, call in enumerate(calls)}
    sizes = [4 * math.prod(map(int, call.var.ty.shape.values)) for call in calls]
    operands = [{number[arg] for arg in call.value.args if arg in number} for call in calls]

    order = sorted(range(len(calls)), key=lambda n: sizes[n])

    body = relax.SeqExpr([relax.DataflowBlock([calls[n] for n in order])], main.body.body)
    return tvm.IRModule({"main": relax.Function(main.params, body, main.ret_ty)})
