"""The reductions that NumPy has and TVM's loop languages lack, and how to write each one."""

SUM = {
    "T": "A sum is a loop with a reduce axis: set the element under `with T.init():`, and add to "
    "it after that, as in Y[vi] += A[vi, vk].",
    "te": "Make an axis with k = te.reduce_axis((0, n)), and write te.sum(value, axis=k).",
    "R": "Use R.sum(x, axis=...).",
}
OTHER_IN_TE = "The reductions are te.sum, te.min and te.max. te.comm_reducer makes others."

# Each row has the names, the advice for Tensor Expression, and the advice for TensorIR.
_ROWS = (
    ("sum reduce_sum dot matmul", SUM["te"], SUM["T"]),
    (
        "mean average avg reduce_mean",
        "A mean is a sum divided by its number of terms. Take te.sum(value, axis=k) in one "
        "te.compute, and divide in a second one.",
        "A mean is a sum divided by its number of terms. Loop over a reduce axis, set the element "
        "to 0 under `with T.init():`, and add to it after that, as in Y[vi] += A[vi, vk] / n.",
    ),
    (
        "prod product reduce_prod",
        "Make the reduction with product = te.comm_reducer(lambda x, y: x * y, lambda dtype: "
        "te.const(1, dtype)), and write product(value, axis=k).",
        "A product is a loop with a reduce axis: set the element to 1 under `with T.init():`, and "
        "multiply it after that, as in Y[vi] *= A[vi, vk].",
    ),
    (
        "amax reduce_max",
        "Write te.max(value, axis=k), where k is from te.reduce_axis.",
        'A maximum is a loop with a reduce axis: set the element to T.min_value("float32") under '
        "`with T.init():`, and then write Y[vi] = T.max(Y[vi], A[vi, vk]).",
    ),
    (
        "amin reduce_min",
        "Write te.min(value, axis=k), where k is from te.reduce_axis.",
        'A minimum is a loop with a reduce axis: set the element to T.max_value("float32") under '
        "`with T.init():`, and then write Y[vi] = T.min(Y[vi], A[vi, vk]).",
    ),
    (
        "cumsum",
        "Sum the terms up to index i: te.sum(te.if_then_else(k <= i, value, 0), axis=k).",
        "Loop over a reduce axis, set the element to 0 under `with T.init():`, and add the terms "
        "up to its index, as in Y[vi] += T.if_then_else(vk <= vi, A[vk], 0).",
    ),
)
# These take several steps, which are the same in both languages.
_STEPS = {
    "var variance": "the mean, the sum of the squared differences from it, and the division",
    "std": "the mean, the sum of the squared differences from it, and the root of that sum over n",
    "norm": "the sum of the squares, and its square root",
    "softmax": "the maximum, the sum of exp(x - maximum), and each exponential over that sum",
    "logsumexp": "the maximum, the sum of exp(x - maximum), and the maximum plus that sum's log",
    "argmax": "the maximum, and the least index whose element equals it",
    "argmin": "the minimum, and the least index whose element equals it",
}


def how_to_write(name: str, dialect: str) -> str | None:
    """Advice for the reduction that NumPy calls `name`. Relax has operators for them."""
    if dialect == "R":
        return None
    for names, in_te, in_tensorir in _ROWS:
        if name in names.split():
            return in_te if dialect == "te" else in_tensorir
    for names, steps in _STEPS.items():
        if name in names.split():
            stage = "te.compute" if dialect == "te" else "block"
            return f"Write one {stage} for each step: {steps}."
    return None
