"""Shares memory between NumPy's arrays and TVM's tensors."""

from typing import Any

import numpy as np
import tvm

from mlckit.records.params import Array


def as_tensor(array: Array) -> Any:
    """A tensor over the array's own memory. It holds on to that memory, but not to the array."""
    if array.dtype.kind == "V":  # NumPy cannot export the likes of bfloat16
        bits = tvm.runtime.from_dlpack(array.view(f"u{array.itemsize}"))
        return bits._create_view(array.shape, array.dtype.name)
    return tvm.runtime.from_dlpack(array.view(np.ndarray))


def as_array(value: Any) -> Array:
    """A number, an array or a tensor on the host, as an array. NumPy's own types are not copied."""
    if not isinstance(value, tvm.runtime.Tensor):
        return np.asarray(value)
    return value.numpy() if np.dtype(str(value.dtype)).kind == "V" else np.from_dlpack(value)
