"""Calls of `mk.ops`, each with a NumPy reference that shares no code with it."""

from dataclasses import dataclass, field

import numpy as np

import mlckit as mk


def convolve(a, w, stride=1, padding=0, layout="NCHW"):
    if layout == "NHWC":
        nchw = convolve(a.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), stride, padding)
        return nchw.transpose(0, 2, 3, 1)
    top, left, bottom, right = np.resize(padding, 4)
    down, across = np.resize(stride, 2)
    a = np.pad(a, [(0, 0), (0, 0), (top, bottom), (left, right)])
    windows = np.lib.stride_tricks.sliding_window_view(a, w.shape[2:], axis=(2, 3))
    return np.einsum("bqyxij,oqij->boyx", windows[:, :, ::down, ::across], w)


def softmax(a, axis=-1):
    powers = np.exp(a - a.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@dataclass
class Call:
    op: str
    sizes: tuple
    options: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.op, *map(str, self.sizes), *map(str, self.options.items())])

    @property
    def program(self):
        return getattr(mk.ops, self.op)(*self.sizes, **self.options)

    def scheduled(self, target):
        return getattr(mk.recipes, self.op)(self.program, target)

    @property
    def reference(self):
        option = self.options.get
        if self.op in ("softmax", "cumsum"):
            function = softmax if self.op == "softmax" else np.cumsum
            return lambda a: function(a, option("axis", -1)).astype(a.dtype)

        def result(a, b, bias):
            if self.op == "conv2d":
                layout = option("layout", "NCHW")
                y = convolve(a, b, option("stride", 1), option("padding", 0), layout)
                y = y + (np.reshape(bias, (-1, 1, 1)) if layout == "NCHW" else bias)
            else:
                y = a @ b + bias
            y = np.maximum(y, 0) if option("relu") or self.op == "bmm_relu" else y
            return y.astype(a.dtype)

        return result if option("bias") else lambda a, b: result(a, b, 0)


def call(op, *sizes, **options):
    return Call(op, sizes, options)


def findings(program, reference, target="cpu"):
    return [f.message for f in mk.check(program, reference, target).findings]
