"""A graph that a hand-written pass has broken is refused in the student's own terms."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import mlckit as mk
from mlckit.models.run import with_hooks


@I.ir_module
class Chain:
    @R.function
    def main(x: R.Tensor((4, 4), "float32")):
        y = R.exp(x)
        z = R.add(y, x)
        out = R.multiply(z, y)
        return out


def in_order(*numbers):
    main = Chain["main"]
    calls = main.body.blocks[0].bindings
    body = relax.SeqExpr([relax.BindingBlock([calls[n] for n in numbers])], main.body.body)
    return tvm.IRModule({"main": relax.Function(main.params, body, main.ret_ty)})


BROKEN = {
    (1, 0, 2): '"z" needs "y", which is only computed later',
    (1, 2): '"z" needs "y", which nothing there computes',
    (0, 1): 'the result needs "out", which nothing there computes',
}


@pytest.mark.parametrize("order", BROKEN)
@pytest.mark.parametrize("call", [mk.show, mk.build, mk.recipes.model])
def test_a_value_that_is_used_too_early_is_named(call, order):
    with pytest.raises(mk.KernelError, match=BROKEN[order]):
        call(in_order(*order))


@pytest.mark.parametrize("order", BROKEN)
def test_a_check_names_it_too(order):
    (finding,) = mk.check(in_order(*order), lambda x: (np.exp(x) + x) * np.exp(x)).findings
    assert BROKEN[order] in finding.cause


def test_the_pass_that_breaks_a_model_is_named():
    steps = {"Keep": lambda mod: mod, "Swap": lambda mod: in_order(1, 0, 2)}
    with pytest.raises(
        ValueError, match=r'The pass Swap breaks the model\. In main, "z" needs "y"'
    ):
        mk.passes(Chain, steps)


def test_symbolic_sizes_branches_and_local_functions_are_not_mistaken_for_that():
    @I.ir_module
    class Varied:
        @R.function
        def main(x: R.Tensor(("n",), "float32"), flag: R.Tensor((), "bool")):
            m = T.int64()

            @R.function
            def twice(v: R.Tensor(ndim=1, dtype="float32")) -> R.Tensor(ndim=1, dtype="float32"):
                return R.add(v, x)

            if flag:
                inner = R.exp(x)
                chosen = R.add(inner, x)
            else:
                chosen = x
            sized = R.match_cast(twice(chosen), R.Tensor((m,), "float32"))
            return R.reshape(sized, (m, 1))

    assert mk.show(Varied).graph.ops[-1] == "reshape"


def test_diverting_a_kernel_leaves_the_module_as_it_was():
    model = relax.transform.LegalizeOps()(Chain)
    before = model.script()
    diverted, hooks = with_hooks(model, ["add"])
    assert [hook.kernel for hook in hooks] == ["add"]
    assert "add" not in mk.show(diverted).nests
    assert model.script() == before
