import numpy as np

from mlckit.grading import Requirement, Spec
from mlckit.grading.structure import products, used_calls


def mixes(work):
    calls = [call for call in used_calls(work.graph) if call.op not in ("reshape", "permute_dims")]
    library = [call for call in calls if call.kind == "library"]
    kernels = [work.lowered(call.op) for call in calls if call.kind == "kernel"]
    if not library or any(products(kernel, 0, 1) for kernel in kernels):
        return 'The product should come from the library function "numpy.matmul".'
    if others := [call.op for call in calls if call.kind not in ("library", "kernel")]:
        return f"{others[0]} is neither the library's function nor the module's own relu."
    return None if kernels else "The ReLU should be the module's own function."


SPEC = Spec(
    format=1,
    kind="program",
    model=True,
    order=3,
    title="A library call",
    statement="""
`library_layer(m, n)` returns a model for `relu(x @ w)`, with `x[m, n]` and `w[n, n]`. Leave the
product to a library, and use the module's own `relu` for the rest.

The kit registers NumPy's `matmul` under the name `"numpy.matmul"`, in destination-passing style.
""",
    hints=[
        "`R.call_tir` is for functions in the module. A library's function goes by its name.",
        '`R.call_dps_packed("numpy.matmul", (x, w), out_ty=...)`',
    ],
    cases=[{"m": 4, "n": 4}, {"m": 2, "n": 5}],
    inputs=lambda m, n: [(m, n), (n, n)],
    reference=lambda x, w: np.maximum(x @ w, 0),
    allows=["numpy.matmul"],
    value_points=4,
    requirements=[Requirement("A library call, then TensorIR", 0, mixes)],
)
