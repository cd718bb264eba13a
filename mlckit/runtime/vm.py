"""Runs a model on TVM's virtual machine. Nothing here guards the caller."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from mlckit.ir import models
from mlckit.ir.calls import outside_calls
from mlckit.ir.lowering import gpu_target
from mlckit.ir.program import Array, Module, function_names
from mlckit.runtime.cuda import device
from mlckit.runtime.cuda.driver import find_device
from mlckit.runtime.targets import Target, resolve, use_every_core

# Given a kernel's name, an array for each of its parameters, and how many of them are inputs,
# it gives the outputs.
RunKernel = Callable[[str, list[Array], int], Sequence[Array]]

_run_kernel: ContextVar[RunKernel] = ContextVar("run_kernel")


class Compiled:
    """A model's `main`, for the CPU or a real GPU."""

    def __init__(self, model: Module, target: Target) -> None:
        use_every_core()
        for name in filter(numpy_function, outside_calls(model)):
            tvm.register_global_func(
                name, partial(_call_numpy, numpy_function(name)), override=True
            )
        if not function_names(model):
            # With no TensorIR, TVM links an empty C file by running g++, which the sandbox bars.
            model = model.clone()
            idle = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0))
            model["mlckit_idle"] = idle.with_attr("global_symbol", "mlckit_idle")
        # For a GPU, the default pipeline would fuse and schedule the kernels again.
        pipeline = relax.get_pipeline("default_build")
        if target.ran_on == "cuda":
            with device.compiling_with_nvrtc():
                built = tvm.compile(
                    model, gpu_target("cuda", find_device().arch), relax_pipeline=pipeline
                )
        else:
            built = tvm.compile(
                model, tvm.target.Target(json.loads(target.config)), relax_pipeline=pipeline
            )
        self.device = tvm.cuda(0) if target.ran_on == "cuda" else tvm.cpu()
        self._machine = relax.VirtualMachine(built, self.device)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return list(_arrays_in(self._machine["main"](*self._upload(inputs))))

    def timer(self, inputs: Sequence[Array]) -> Callable[[int], float]:
        arguments = self._upload(inputs)

        def seconds(calls: int) -> float:
            evaluate = self._machine.time_evaluator("main", self.device, number=calls, repeat=1)
            return float(evaluate(*arguments).mean * calls)

        return seconds

    def _upload(self, inputs: Sequence[Array]) -> list[Any]:
        return [tvm.runtime.tensor(array, self.device) for array in inputs]


class Stepwise:
    """Runs a model's graph on the VM, but hands each kernel's call to a Python function."""

    def __init__(self, model: Module) -> None:
        diverted, hooks = models.with_hooks(model)
        for name, outputs in hooks:
            hook = partial(_hand_over, name, outputs)
            tvm.register_global_func(f"{models.HOOK}.{name}.{outputs}", hook, override=True)
        self._compiled = Compiled(diverted, resolve("cpu"))

    def run(self, inputs: Sequence[Array], run_kernel: RunKernel) -> list[Array]:
        raised: list[BaseException] = []

        def remembering(name: str, arrays: list[Array], count: int) -> Sequence[Array]:
            try:
                return run_kernel(name, arrays, count)
            except BaseException as error:  # the VM would turn it into a bare RuntimeError
                raised.append(error)
                raise

        token = _run_kernel.set(remembering)
        try:
            return self._compiled.run(inputs)
        except Exception as error:
            raise raised[0] if raised else error from None
        finally:
            _run_kernel.reset(token)


def numpy_function(name: str) -> Any:
    """A model can call any of NumPy's ufuncs as a library, by a name such as "numpy.matmul"."""
    found = getattr(np, name.removeprefix("numpy."), None) if name.startswith("numpy.") else None
    return found if isinstance(found, np.ufunc) else None


def _call_numpy(function: np.ufunc, *tensors: Any) -> None:
    *inputs, out = tensors
    if len(inputs) != function.nin:
        raise TypeError(
            f"numpy.{function.__name__} takes {function.nin} inputs, not {len(inputs)}."
        )
    result = np.empty(tuple(out.shape), str(out.dtype))
    out.copyfrom(function(*(tensor.numpy() for tensor in inputs), out=result))


def _hand_over(name: str, outputs: int, *arguments: Any) -> None:
    arrays = [a.numpy() if hasattr(a, "numpy") else np.asarray(a) for a in arguments]
    results = _run_kernel.get()(name, arrays, len(arrays) - outputs)
    for tensor, result in zip(arguments[-outputs:], results, strict=True):
        tensor.copyfrom(result)


def _arrays_in(result: Any) -> Iterator[Array]:
    if isinstance(result, tvm_ffi.Array | list | tuple):
        for part in result:
            yield from _arrays_in(part)
    else:
        yield result.numpy() if hasattr(result, "numpy") else np.asarray(result)
