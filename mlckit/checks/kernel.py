"""A compiled program that takes and returns NumPy arrays, and guards its caller."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlckit.checks import limits
from mlckit.checks.evidence import overrun
from mlckit.checks.trial import random_inputs
from mlckit.display import Displayed
from mlckit.ir import program as programs
from mlckit.ir.cost import read_cost
from mlckit.ir.plain import Unsupported
from mlckit.ir.program import Array, Module, Param, describe
from mlckit.launches import Launch
from mlckit.report import Finding, KernelError
from mlckit.runtime import native
from mlckit.runtime.targets import Target
from mlckit.runtime.timing import Timer

_HARMLESS = ("axis-extent", "unwritten-output")


def as_argument(param: Param, value: Any) -> Array:
    """Python numbers and lists take the parameter's dtype. Arrays must have it already."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind in "OUS":
        raise TypeError(f"Expected {param}, but {param.name} is a {type(value).__name__}.")
    if (param.scalar or not hasattr(value, "dtype")) and np.can_cast(
        array.dtype, param.dtype, "same_kind"
    ):
        array = array.astype(param.dtype)
    _require_fit(param, array)
    return array


def _require_fit(param: Param, array: Array) -> None:
    sizes = zip(param.shape, array.shape, strict=False)
    fits = array.ndim == len(param.shape) and all(isinstance(a, str) or a == b for a, b in sizes)
    problem = (
        f"Argument {param.name} should be {describe(param.dtype, param.shape)}, "
        f"but is {describe(array.dtype, array.shape)}."
    )
    if not fits:
        raise ValueError(problem)
    if array.dtype != np.dtype(param.dtype):
        raise TypeError(f'{problem} Convert it with .astype("{param.dtype}").')


class Kernel(Displayed, ABC):
    """Call it with the inputs to get the outputs, or with every parameter to fill your own."""

    launches: tuple[Launch, ...] = ()  # of the last call, on the simulator

    def __init__(self, module: Module, name: str, target: Target, sanitize: bool) -> None:
        self.name, self.module, self.sanitize = name, module, sanitize
        self.ran_on, self.note = target.ran_on, target.note
        self.target, self.params = target, self.read_parameters()
        self.input_count = programs.count_inputs(self.params)
        self._known: dict[object, tuple[Param, ...]] = {}  # the calls that have been let through

    @abstractmethod
    def source(self, language: str = ...) -> str:
        """The generated code."""

    @abstractmethod
    def with_source(self, text: str) -> "Kernel":
        """A kernel that runs `text`, an edited copy of `source()`. This one stays as it is."""

    def read_parameters(self) -> tuple[Param, ...]:
        return programs.parameters(self.module)

    def sample_inputs(self, seed: int) -> list[Array]:
        return random_inputs(self.module, self.input_count, seed)

    def flops(self, arrays: list[Array]) -> float:
        return read_cost(programs.specialize(self.module, arrays)).flops

    def inspect(self, module: Module, given: Sequence[Array]) -> Sequence[Finding]:
        """What a call would do wrong. `module` has the call's sizes."""
        raise NotImplementedError

    def execute(self, arrays: list[Array], given: int) -> None:
        """Leaves the results in `arrays`, of which the first `given` came from the caller."""
        raise NotImplementedError

    def require_margins(self, arrays: list[Array]) -> None:
        for param, array in zip(self.params, arrays, strict=True):
            if native.overran(array):
                raise KernelError([overrun(param.name, sanitized=False)])

    def timer(self, arrays: list[Array]) -> Timer:
        raise TypeError(f"A kernel on {self.ran_on} has counts, but no times.")

    def __call__(self, *arguments: Any) -> Any:
        arrays = self.prepare(arguments)
        self.execute(arrays, len(arguments))
        results = []
        for position, param in enumerate(self.params):
            if position < len(arguments) and param.written:
                arguments[position][...] = arrays[position]
                results.append(arguments[position])
            elif position >= len(arguments):
                results.append(arrays[position])
        return results[0] if len(results) == 1 else tuple(results)

    def prepare(self, arguments: Sequence[Any]) -> list[Array]:
        """An array for every parameter, once it is known that the kernel can run on them."""
        if len(arguments) not in (self.input_count, len(self.params)):
            inputs = ", ".join(map(str, self.params[: self.input_count]))
            raise TypeError(
                f"The kernel takes {self.input_count} inputs ({inputs}), or all {len(self.params)} "
                f"parameters, but got {len(arguments)}."
            )
        given = []
        for param, value in zip(self.params, arguments, strict=False):
            if param.written and not (isinstance(value, np.ndarray) and value.flags.writeable):
                raise TypeError(
                    f"The kernel writes {param.name}, so it needs a writable NumPy array."
                )
            given.append(as_argument(param, value))
        # Sizes and integer scalars decide which elements are touched, so new ones get a new test.
        call = tuple(a.item() if a.ndim == 0 and a.dtype.kind in "iu" else a.shape for a in given)
        if call not in self._known:
            self._known[call] = self._admit(given)
        return native.arguments(self._known[call], given)

    def _admit(self, given: list[Array]) -> tuple[Param, ...]:
        module = programs.specialize(self.module, given)
        params = programs.parameters(module)
        for param, array in zip(params, given, strict=False):
            _require_fit(param, array)
        cost = read_cost(module)
        small = (
            cost.statements <= limits.MAX_GUARDED_STATEMENTS
            and cost.elements <= limits.MAX_ELEMENTS
        )
        if self.sanitize and small:
            try:
                self.enforce(self.inspect(module, given))
            except Unsupported as construct:
                message = f"The sanitizer cannot follow {construct}, so this kernel runs unchecked."
                warnings.warn(message, stacklevel=4)
        return params

    def enforce(self, findings: Sequence[Finding]) -> None:
        if any(finding.kind not in _HARMLESS for finding in findings):
            raise KernelError(findings)
        for finding in findings:
            warnings.warn(repr(finding), stacklevel=5)
