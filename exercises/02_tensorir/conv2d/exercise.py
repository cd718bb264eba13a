import numpy as np

from mlckit.grading import Spec


def reference(a, w):
    windows = np.lib.stride_tricks.sliding_window_view(a, w.shape[2:], axis=(2, 3))
    return np.einsum("bqyxij,oqij->boyx", windows, w)


SPEC = Spec(
    format=1,
    kind="program",
    order=2,
    title="Two-dimensional convolution",
    statement="""
Write `conv2d(n, ci, h, w, co, k)`, which returns a program over these buffers:

- `A[n, ci, h, w]`: `n` images, each with `ci` channels of `h` × `w` pixels.
- `W[co, ci, k, k]`: `co` filters, each with a `k` × `k` window for every input channel.
- `C[n, co, h - k + 1, w - k + 1]`: one output channel for each filter.

`C[b, o, y, x]` is the sum of `A[b, q, y + dy, x + dx] * W[o, q, dy, dx]` over every channel `q` and
every position `dy`, `dx` in the window. There is no padding, and the stride is 1.

The sizes already use names such as `k` and `n`, so give your loops other names.

Put each statement in a block, and declare an axis for each loop. That earns points of its own.
""",
    hints=[
        "The formula has seven indices, so the program has seven loops.",
        "The four that index `C` are spatial. The other three are summed over.",
        'Use `T.axis.remap("SSSSRRR", [b, o, y, x, q, dy, dx])`, and zero `C` in `T.init()`.',
    ],
    cases=[
        {"n": 1, "ci": 1, "h": 8, "w": 8, "co": 2, "k": 3},
        {"n": 2, "ci": 3, "h": 7, "w": 9, "co": 4, "k": 3},
        {"n": 3, "ci": 2, "h": 9, "w": 6, "co": 1, "k": 2},
        {"n": 2, "ci": 2, "h": 6, "w": 7, "co": 3, "k": 4},
    ],
    inputs=lambda n, ci, h, w, co, k: [(n, ci, h, w), (co, ci, k, k)],
    reference=reference,
    value_points=8,
    declaration_points=2,
)
