"""Compiles a module for the CPU, and calls it on NumPy arrays. Nothing here guards the caller."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te

from mlckit.ir.program import Array, Module, Param, as_module, has_assertions
from mlckit.runtime.targets import Target, resolve, use_every_core

_ALIGNMENT = 64  # TVM's kernels assume it
_MARGIN, _MARK = 1024, 0xA5

# TVM's JIT optimises the machine code whatever the opt-level. These switch that off, pass by pass.
_SKIPPED_PASSES = (
    *("lsr", "cgp", "machine-licm", "machine-cse", "machine-sink", "block-placement"),
    *("branch-fold", "post-ra", "copyprop", "peephole", "machine-dce", "early-taildup"),
)
UNOPTIMISED: dict[str, Any] = {
    "opt-level": 0,
    "cl-opt": [
        *("-fast-isel:bool=1", "-live-debug-variables:bool=0", "-enable-misched:bool=0"),
        *(f"-disable-{name}:bool=1" for name in _SKIPPED_PASSES),
    ],
}


def allocate(shape: Sequence[int], dtype: Any) -> Array:
    """Zeroed memory that a kernel can use directly, with a margin of marked bytes on each side."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 2 * _MARGIN + _ALIGNMENT, np.uint8)
    start = _MARGIN + -raw.ctypes.data % _ALIGNMENT
    raw[:start] = raw[start + size :] = _MARK
    return np.ndarray(shape, dtype, raw, start)


def overran(array: Array) -> bool:
    """Whether something has written in the margins of an array from `allocate`."""
    raw = np.asarray(array.base)
    start = array.ctypes.data - raw.ctypes.data
    return bool((raw[:start] != _MARK).any() or (raw[start + array.nbytes :] != _MARK).any())


def copy(array: Array) -> Array:
    result = allocate(array.shape, array.dtype)
    result[...] = array
    return result


def poison_of(dtype: Any) -> Array:
    """A value that no kernel is likely to compute: a NaN with a signature, or an odd integer."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iub":
        return np.frombuffer(b"\x5a" * dtype.itemsize, dtype).reshape(())
    bits = np.array(np.nan, dtype).view(f"u{dtype.itemsize}")
    return np.frombuffer((bits | 0x15).tobytes(), dtype).reshape(())


def poisoned(param: Param) -> Array:
    """An output filled so that an element that is never written stands out."""
    array = allocate(param.sizes, param.dtype)
    bits = f"u{array.itemsize}"
    array.view(bits)[...] = poison_of(param.dtype).view(bits)
    return array


def arguments(params: Sequence[Param], given: Sequence[Array]) -> list[Array]:
    """An array for every parameter: copies of the given ones, then poisoned outputs."""
    return [*map(copy, given), *map(poisoned, params[len(given) :])]


def still_poisoned(array: Array) -> Array:
    bits = f"u{array.itemsize}"
    return np.asarray(array.view(bits) == poison_of(array.dtype).view(bits))


class Compiled:
    """A module's `main`, as machine code."""

    def __init__(
        self, module: Module, target: Target, pipeline: str = "default", **options: object
    ) -> None:
        use_every_core()
        config = tvm.target.Target(json.loads(target.config) | options)
        self.library = tvm.tirx.build(module, config, pipeline)
        self._main = self.library["main"]
        self._scalars = [not tvm.tirx.is_buffer_var(param) for param in module["main"].params]

    def bind(self, arrays: Sequence[Array]) -> Callable[[], object]:
        """A call on these arrays, which come from `allocate` and are not copied."""
        arguments = self._arguments(arrays)
        return lambda: self._main(*arguments)

    def timer(self, arrays: Sequence[Array]) -> Callable[[int], float]:
        """Seconds for a number of calls, timed in C++ so that Python's overhead stays out."""
        arguments = self._arguments(arrays)

        def seconds(calls: int) -> float:
            evaluate = self.library.time_evaluator("main", tvm.cpu(), number=calls, repeat=1)
            return float(evaluate(*arguments).mean * calls)

        return seconds

    def _arguments(self, arrays: Sequence[Array]) -> list[Any]:
        pairs = zip(arrays, self._scalars, strict=True)
        return [array.item() if scalar else _as_tensor(array) for array, scalar in pairs]


def compiled_quickly(module: Module, target: Target) -> Compiled:
    """For one short run on arguments known to fit: TVM's passes all run, but not LLVM's."""
    with tvm.transform.PassContext(config={"tirx.disable_assert": not has_assertions(module)}):
        return Compiled(module, target, "default", **UNOPTIMISED)


def _as_tensor(array: Array) -> Any:
    if array.dtype.kind == "V":  # NumPy cannot export the likes of bfloat16
        bits = tvm.runtime.from_dlpack(array.view(f"u{array.itemsize}"))
        return bits._create_view(array.shape, array.dtype.name)
    return tvm.runtime.from_dlpack(array)


def warm_up() -> None:
    """LLVM's first compilation is slow. Pay for it once, before forking."""
    source = te.placeholder((4,))
    Compiled(as_module([source, te.compute((4,), lambda i: source[i] + 1)]), resolve("cpu"))
