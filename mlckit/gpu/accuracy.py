"""Computes a tolerance for a device whose math functions, such as sin and exp, are inexact.

The simulator runs the program as it is, and then with the largest permitted error in one function
at a time. The distance that each output element moves is its allowance. Only the device's own
error is excused: a program that is wrong with exact functions is still reported.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from mlckit.core.backend import Call, Executable
from mlckit.core.comparison import Outputs, TestCase, distance
from mlckit.core.guard import Stage
from mlckit.core.jobs import RunRequest, reporting_own_errors, run_optional_job
from mlckit.core.worker import Worker
from mlckit.ir import program as programs
from mlckit.ir.findings import Finding
from mlckit.ir.nodes import Node, find, op_name
from mlckit.ir.program import Module, is_model
from mlckit.ir.records import Array
from mlckit.ir.signature import parameters
from mlckit.models.run import KernelByKernel, LegalizedModel, apply_in_place_updates

Signs = tuple[float, float]  # a frequency and a phase, as in `with_error_in`
# Errors that can pile up in a sum: all positive, or with the sign of x, of cos x or of sin x.
_BIASED: list[Signs] = [(0, 0), (1e-3, -math.pi / 2), (1, 0), (1, -math.pi / 2)]
_SCATTERED: list[Signs] = [(37.0 * 1.37**n, float(n)) for n in range(14)]
_MARGIN = 1.25
_DEVIATIONS = 8  # standard deviations of the scattered runs' errors, added to the largest


@dataclass(frozen=True)
class Allowance:
    """A program's exact results, and the error that each element may have on the device."""

    exact: Sequence[Array]  # the results with exact functions
    errors: Sequence[Array]  # how far inexact ones can move each element


def without_device_error(
    case: TestCase, outputs: Outputs, request: RunRequest, worker: Worker, timeout: float
) -> Outputs:
    """Move each output towards its exact value by up to its allowance.

    Returns `outputs` itself if they already match or nothing moves.
    """
    if not request.backend.is_inexact or case.tolerance or not any(case.mismatches(outputs)):
        return outputs
    found = run_optional_job(worker, find_allowance, request, timeout)[-1]
    if not isinstance(found, Allowance):
        return outputs
    # Edited code may be right where the program itself is not.
    targets = case.expected if request.backend.edit else found.exact
    arrays = []
    for got, target, error in zip(outputs.arrays, targets, found.errors, strict=True):
        wanted = target.reshape(got.shape)
        with np.errstate(all="ignore"):
            moved = got + np.clip(wanted.astype(float) - got, -error, error)
        arrays.append(np.where(distance(got, wanted) > 0, moved, got).astype(got.dtype))
    if all(map(np.array_equal, arrays, outputs.arrays)):
        return outputs
    return replace(outputs, arrays=arrays)


def find_allowance(request: RunRequest) -> Iterator[Stage | Allowance | Finding]:
    """Run the worker job that computes an `Allowance`."""
    yield from reporting_own_errors(_allowance(request))


def inexact_functions(module: Module) -> set[str]:
    """Return the functions in `main` that WGSL does not require to be correctly rounded."""
    names = map(_name_of, find(module["main"].body, tvm.ir.Call, tirx.Div))
    return {name for name in names if hasattr(_Bounds, name)}


def with_error_in(module: Module, name: str) -> Module:
    """Add the largest permitted error to every call of one function in `main`.

    `main` gets two new leading parameters, a frequency and a phase. The error at x has the sign of
    cos(frequency * x + phase).
    """
    frequency = tirx.Var("error_frequency", "float32")
    phase = tirx.Var("error_phase", "float32")

    def with_error(node: Node) -> Node:
        if _name_of(node) != name:
            return node
        operands = [node.a, node.b] if isinstance(node, tirx.Div) else list(node.args)
        value, *arguments = (each.astype("float32") for each in (node, *operands))
        bound = getattr(_Bounds(node.ty.dtype == "float16"), name)(value, *arguments)
        angle = frequency * sum(arguments[1:], arguments[0]) + phase
        error = tirx.Select(tirx.cos(angle) >= 0, bound, -bound)
        # An infinite value, as of log(0), has no error.
        return (value + tirx.Select(bound < 1e30, error, 0 * phase)).astype(node.ty.dtype)

    func = module["main"]
    body = tvm_ffi.structural_map(func.body, [(tvm.ir.Call, with_error), (tirx.Div, with_error)])
    params = [frequency, phase, *func.params]
    return programs.with_main(module, tirx.PrimFunc(params, body, func.ret_type, func.attrs))


def _allowance(request: RunRequest) -> Iterator[Stage | Allowance]:
    """Yield a stage for each simulated run, then the allowance if any function is inexact."""
    stage = Stage("finding how far inexact functions can move the results")
    yield stage
    module = programs.load(request.saved)
    backend = request.backend.for_testing()
    call = request.call_of(module)
    model = LegalizedModel(module, backend) if is_model(module) else None
    kernels = model.kernels.values() if model else [call.module]
    names = {name for kernel in kernels for name in inexact_functions(kernel)}
    if not names:
        return
    graph = KernelByKernel(model) if model else None
    compiled: dict[object, tuple[Module, Executable]] = {}

    def results(name: str, signs: Signs) -> Sequence[Array]:
        """Run the program with an error in one function. One lowering serves for all signs."""

        def run(kernel: str, inner: Call, *_: object) -> Sequence[Array]:
            identity = kernel, inner.sizes, name
            if identity not in compiled:
                module = with_error_in(inner.module, name)
                compiled[identity] = module, backend.compile(module)
            module, executable = compiled[identity]
            given = [*(np.asarray(number, "float32") for number in signs), *inner.given]
            arrays = executable.run(Call(module, parameters(module), given)).arrays[len(signs) :]
            return apply_in_place_updates(inner, arrays) if graph else arrays

        arrays = graph.run(call, run).arrays if graph else run("main", call)
        return arrays[call.first_result :]

    exact = results("no function", _BIASED[0])
    errors = [np.zeros(array.shape) for array in exact]
    for name in sorted(names):
        runs = []
        for signs in (*_BIASED, *_SCATTERED):
            runs.append(list(map(distance, results(name, signs), exact)))
            yield stage  # each run gets the whole timeout
        for total, moves in zip(errors, zip(*runs, strict=True), strict=True):
            sizes = np.nan_to_num(np.stack(moves), posinf=0)
            total += _MARGIN * sizes.max(axis=0) + _DEVIATIONS * sizes[len(_BIASED) :].std(axis=0)
    yield Allowance(exact, errors)


class _Bounds:
    """The largest absolute error of each inexact function. A method has the function's name.

    Each method takes the function's value `y` and its arguments, and returns a float32 expression.
    The bounds are from "Floating Point Accuracy" in the WGSL specification. Where that says
    "inherited from" an expression, the bound here is that expression's, to first order.
    """

    def __init__(self, is_half: bool) -> None:
        self._is_half = is_half
        self._step = 2.0**-10 if is_half else 2.0**-23  # the most that one ULP is of a value

    def _ulps(self, count: Node, y: Node) -> Node:
        return tirx.abs(y) * self._step * count

    def divide(self, y: Node, *_: Node) -> Node:
        return self._ulps(2.5, y)

    def rsqrt(self, y: Node, x: Node) -> Node:
        return self._ulps(2, y)

    def sqrt(self, y: Node, x: Node) -> Node:
        return self._ulps(4.5, y)  # 1 / inverseSqrt(x)

    def exp(self, y: Node, x: Node) -> Node:
        return self._ulps(2 * tirx.abs(x) + (1 if self._is_half else 3), y)

    def sigmoid(self, y: Node, x: Node) -> Node:
        return self.exp(y, x) + self._ulps(3, y)  # TVM writes 1 / (1 + exp(-x))

    def log(self, y: Node, x: Node) -> Node:
        near_one = tirx.const(2.0**-7 if self._is_half else 2.0**-21, "float32")
        return tirx.Select(tirx.all(x >= 0.5, x <= 2), near_one, self._ulps(3, y))

    def pow(self, y: Node, x: Node, power: Node) -> Node:
        base = tirx.max(tirx.abs(x), 2.0**-126)  # exp2(power * log2(x))
        exponent = tirx.log2(base)
        in_exponent = tirx.abs(power) * (self.log(exponent, base) + self._ulps(1, exponent))
        return self.exp(y, power * exponent) + tirx.abs(y) * in_exponent

    def sin(self, y: Node, x: Node) -> Node:
        # WGSL promises nothing outside [-π, π]. There, allow also for reducing x to that range.
        return self._ulps(2, x) + (2.0**-7 if self._is_half else 2.0**-11)

    def tan(self, y: Node, x: Node) -> Node:
        return self.sin(y, x) * (1 + tirx.abs(y)) / tirx.abs(tirx.cos(x)) + self.divide(y)

    def atan(self, y: Node, *_: Node) -> Node:
        return self._ulps(5 if self._is_half else 4096, y)

    def asin(self, y: Node, x: Node) -> Node:
        return tirx.max(self.atan(y), 3.91e-3 if self._is_half else 6.81e-5)

    def sinh(self, y: Node, x: Node) -> Node:
        return self.exp(tirx.abs(y) + 1, x)  # (exp(x) ± exp(-x)) / 2

    def tanh(self, y: Node, x: Node) -> Node:
        ratio = self.exp(tirx.abs(y) + 1, tirx.min(tirx.abs(x), 90))  # sinh(x) / cosh(x)
        return tirx.max(ratio + self.divide(y), 1e-5)

    def asinh(self, y: Node, x: Node) -> Node:
        inside = tirx.exp(y)  # log(x + sqrt(x * x ± 1)), whose terms cancel for a negative x
        return self.log(y, inside) + self._ulps(6, tirx.abs(x) + 1) / inside

    def atanh(self, y: Node, x: Node) -> Node:
        return self.log(y, tirx.exp(2 * y)) + 2 * self._step  # log((1 + x) / (1 - x)) / 2

    exp2 = exp
    log2 = log
    cos = sin
    atan2 = atan
    acos = asin
    cosh = sinh
    acosh = asinh


def _name_of(node: Node) -> str:
    """Return the name of the function that a call or division applies to floats, or ""."""
    if str(node.ty) not in ("float32", "float16"):
        return ""
    return "divide" if isinstance(node, tirx.Div) else op_name(node)
