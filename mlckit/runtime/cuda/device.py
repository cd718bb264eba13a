"""Runs a module on a real GPU, through TVM's CUDA runtime."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from mlckit.ir.lowering import gpu_target
from mlckit.ir.program import Array, Module
from mlckit.runtime.cuda.driver import Unavailable, find_device
from mlckit.runtime.cuda.nvrtc import compile_cubin, package_file

_COMPILER_HOOK = "tvm_callback_cuda_compile"
_never_freed: list[object] = []


@cache
def load_runtime() -> None:
    """`import tvm` gives up on CUDA in silence when it cannot find libcudart. pip has one."""
    if tvm.get_global_func("device_api.cuda", allow_missing=True) is not None:
        return
    windows = sys.platform == "win32"
    try:
        cudart = package_file(
            "nvidia-cuda-runtime", "cudart64_13.dll" if windows else "libcudart.so.13"
        )
        ctypes.CDLL(str(cudart), ctypes.RTLD_GLOBAL)
        name = "tvm_runtime_cuda.dll" if windows else "libtvm_runtime_cuda.so"
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / name))
    except OSError as error:
        raise Unavailable("TVM's CUDA runtime does not load", str(error)) from error


@contextmanager
def compiling_with_nvrtc(edited: str | None = None) -> Iterator[None]:
    """TVM's own hook looks for the headers of an installed toolkit."""
    arch = find_device().arch
    load_runtime()
    stock = tvm.get_global_func(_COMPILER_HOOK, allow_missing=True)

    def hook(source: str) -> bytearray:
        return bytearray(compile_cubin(edited or source, arch).data)

    tvm_ffi.register_global_func(_COMPILER_HOOK, hook, override=True)
    try:
        yield
    finally:
        if stock is not None:
            tvm_ffi.register_global_func(_COMPILER_HOOK, stock, override=True)


class Compiled:
    """A module's `main`, for the first GPU. `edited` replaces the CUDA that TVM generates."""

    def __init__(self, module: Module, edited: str | None = None) -> None:
        with compiling_with_nvrtc(edited):
            self.library = tvm.tirx.build(module, gpu_target("cuda", find_device().arch))
        self.device = tvm.cuda(0)
        self._scalars = [not tvm.tirx.is_buffer_var(param) for param in module["main"].params]

    def bind(self, arrays: Sequence[Array]) -> Callable[[], object]:
        return lambda: self.run(arrays)

    def run(self, arrays: Sequence[Array]) -> None:
        """Copies the arrays to the device, runs, and copies them back."""
        arguments = self._upload(arrays)
        with self._surviving_a_fault(arguments):
            self.library["main"](*arguments)
            self.device.sync()  # a kernel's fault is only reported here
        for array, argument, scalar in zip(arrays, arguments, self._scalars, strict=True):
            if not scalar:
                array[...] = argument.numpy()

    def timer(self, arrays: Sequence[Array]) -> Callable[[int], float]:
        """TVM times with CUDA events, and waits for the device. The copies are not timed."""
        arguments = self._upload(arrays)

        def seconds(calls: int) -> float:
            evaluate = self.library.time_evaluator("main", self.device, number=calls, repeat=1)
            with self._surviving_a_fault(arguments):
                return float(evaluate(*arguments).mean * calls)

        return seconds

    @contextmanager
    def _surviving_a_fault(self, arguments: list[Any]) -> Iterator[None]:
        """After a fault every CUDA call fails, and TVM aborts if that happens while it frees."""
        try:
            yield
        except RuntimeError:
            _never_freed.append((self.library, arguments))
            raise

    def _upload(self, arrays: Sequence[Array]) -> list[Any]:
        pairs = zip(arrays, self._scalars, strict=True)
        return [a.item() if scalar else tvm.runtime.tensor(a, self.device) for a, scalar in pairs]
