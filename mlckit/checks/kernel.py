"""`mk.build`: a compiled program that takes and returns NumPy arrays, and guards its caller."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlckit.checks import limits
from mlckit.checks.lint import bound_to_gpu
from mlckit.checks.sanitizer import sanitize as run_sanitizer
from mlckit.display import Displayed
from mlckit.ir import program as programs
from mlckit.ir.cost import read_cost
from mlckit.ir.plain import Unsupported
from mlckit.ir.program import Array, Module, Param, Program, describe
from mlckit.report import Finding
from mlckit.runtime import native
from mlckit.runtime.targets import Target, resolve

_SOURCES = {"llvm": "ll", "asm": "asm"}
_HARMLESS = ("axis-extent", "unwritten-output")


class KernelError(RuntimeError):
    """A kernel was not built or not run, because of its `findings`."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__("\n".join(["The kernel was not run.", *map(repr, findings)]))
        self.findings = tuple(findings)


def build(
    program: Program, target: Any = "cpu", *, func: str | None = None, sanitize: bool = True
) -> "Kernel":
    """Compile a program. The kernel's first call is sanitized, unless `sanitize` is false."""
    module, name = programs.pick_function(program, func)
    return Kernel(programs.isolate(module, name), name, resolve(target), sanitize)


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


class Kernel(Displayed):
    """Call it with the inputs to get the outputs, or with every parameter to fill your own."""

    def __init__(self, module: Module, name: str, target: Target, sanitize: bool) -> None:
        cost = read_cost(module)
        if refusal := bound_to_gpu(cost) or limits.too_large_to_compile(cost):
            raise KernelError([refusal])
        self.name, self.module, self.ran_on = name, module, target.ran_on
        self.params = programs.parameters(module)
        self.input_count = programs.count_inputs(self.params)
        self.compiled = native.Compiled(module, target)
        self._sanitize = sanitize
        self._known: dict[object, tuple[Param, ...]] = {}  # the calls that have been let through

    def source(self, language: str = "llvm") -> str:
        """The generated code: "llvm" for LLVM IR, "asm" for assembly."""
        if language not in _SOURCES:
            raise ValueError(f'Unknown language {language!r}. Use "llvm" or "asm".')
        return str(self.compiled.library.inspect_source(_SOURCES[language]))

    def __call__(self, *arguments: Any) -> Any:
        arrays = self.prepare(arguments)
        self.compiled.bind(arrays)()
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
        outputs = self._known[call][len(given) :]
        return [*map(native.copy, given), *map(native.poisoned, outputs)]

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
        if self._sanitize and small:
            try:
                findings = run_sanitizer(module, given, inputs=0).findings
            except Unsupported as construct:
                message = f"The sanitizer cannot follow {construct}, so this kernel runs unchecked."
                warnings.warn(message, stacklevel=4)
                return params
            if any(finding.kind not in _HARMLESS for finding in findings):
                raise KernelError(findings)
            for finding in findings:
                warnings.warn(repr(finding), stacklevel=4)
        return params
