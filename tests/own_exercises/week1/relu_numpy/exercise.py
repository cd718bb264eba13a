import numpy as np

from mlckit.grading import Spec

SPEC = Spec(
    format=1,
    kind="numpy",
    title="ReLU",
    statement="Return `x` with its negative values replaced by 0.",
    hints=["`np.where`"],
    cases=[{"n": 20}],
    inputs=lambda n: [(n,)],
    reference=lambda x: np.maximum(x, 0),
    value_points=2,
)
