"""A compiled program that takes and returns NumPy arrays, and guards its caller."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from mlckit.backends import kept
from mlckit.backends.arrays import guarded_copy
from mlckit.backends.base import Backend, Call, Outcome
from mlckit.backends.guarded import Guarded
from mlckit.backends.jobs import guarded
from mlckit.backends.models import is_registered_here
from mlckit.backends.remote import Isolated
from mlckit.checks.inputs import as_argument, random_inputs, require_agreement, require_fit
from mlckit.display import Displayed
from mlckit.ir.calls import calls_unknown_code
from mlckit.ir.in_place import written_inputs
from mlckit.ir.program import Module, is_model
from mlckit.ir.signature import parameters
from mlckit.records.findings import Finding, KernelError
from mlckit.records.launches import Launch, Resources
from mlckit.records.params import Array, count_inputs
from mlckit.text import some_of

_MAX_SOURCE_CHARACTERS = 10**6


@dataclass(frozen=True, repr=False)
class ResourceTable(Displayed):
    kernels: tuple[Resources, ...]

    def __getitem__(self, index: int) -> Resources:
        return self.kernels[index]


class Kernel(Displayed):
    """Call it with the inputs to get the outputs, or with every parameter to fill your own."""

    def __init__(self, module: Module, name: str, backend: Backend, sanitize: bool) -> None:
        self.module, self.name, self.sanitize = module, name, sanitize
        self.backend = backend
        self.executable = _compile(module, name, backend, sanitize)
        self.ran_on, self.note = backend.name, backend.note
        self.is_model, self._declared = is_model(module), parameters(module)
        self.params = self._declared  # those that a call takes
        self.input_count = count_inputs(self.params)
        self.bound: dict[int, Array] = {}  # by position among the declared parameters
        self._free = list(range(len(self.params)))
        self._symbolic = [n for n, p in enumerate(self.params[: self.input_count]) if p.is_symbolic]
        self._written = cache(partial(written_inputs, module))
        self.launches: tuple[Launch, ...] = ()  # of the last call that was simulated
        self._sized: dict[object, Call] = {}

    def __call__(self, *arguments: Any) -> Any:
        call = self._call(arguments)
        outcome, results = self.run(call), []
        for param, own, position in zip(self.params, arguments, self._free, strict=False):
            if param.written:
                own[...] = outcome.arrays[position]
                results.append(own)
        results += outcome.arrays[len(call.given) :]
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, call: Call) -> Outcome:
        """Make a call from `prepare`."""
        outcome = self.executable.run(call)
        for finding in outcome.findings:
            warnings.warn(repr(finding), stacklevel=3)
        self.launches = outcome.launches or self.launches
        return outcome

    def bind(self, /, **inputs: Any) -> "Kernel":
        """A kernel that keeps a copy of these inputs where it runs, and takes the rest.

        If a model writes to one in place, each call sees what the last one wrote.
        """
        free = list(zip(self._free, self.params[: self.input_count], strict=False))
        open_inputs = [(n, param) for n, param in free if not param.written]
        bound, names = dict(self.bound), [param.name for _, param in open_inputs]
        for name, value in inputs.items():
            if names.count(name) != 1:
                problem = "several inputs" if name in names else "no input"
                known = some_of(names) or "none"
                raise TypeError(f"The kernel has {problem} called {name} to bind. It has {known}.")
            position, param = open_inputs[names.index(name)]
            array = as_argument(param, value)
            bound[position] = self._to_keep(position, array)
        require_agreement([self._declared[n] for n in bound], list(bound.values()))
        result = copy.copy(self)
        result.bound, result._free = bound, [n for n in self._free if n not in bound]
        result.params = tuple(self._declared[n] for n in result._free)
        result.input_count = self.input_count - len(inputs)
        open_sizes = {size for p in result.params for size in p.shape if isinstance(size, str)}
        result._symbolic = [n for n in self._symbolic if open_sizes & {*self._declared[n].shape}]
        return result

    def _to_keep(self, position: int, array: Array) -> Array:
        is_state = self.is_model and position in self._written(only_in_place=True)
        if self.is_model and not is_state and position in self._written():
            return array.copy()  # a kernel uses it as scratch, so each call needs it afresh
        if (keeping := kept.keeping(array)) is None:
            return kept.keep(guarded_copy(array), is_state)
        keeping.is_state |= is_state
        return array

    def sample_inputs(self, seed: int = 0) -> list[Array]:
        """Random values for the inputs that a call takes."""
        count = self.input_count + len(self.bound)
        drawn = random_inputs(self.module, count, seed, known=self.bound)
        return [array for n, array in enumerate(drawn) if n not in self.bound]

    def with_bound(self, arguments: Sequence[Array]) -> list[Array]:
        """A call's leading arguments, with the bound ones in their places."""
        placed = self.bound | dict(zip(self._free, arguments, strict=False))
        return [placed[n] for n in range(len(placed))]

    def source(self, language: str | None = None) -> str:
        """The generated code.

        On a CPU it is "c", to read and edit; or what really runs, "llvm" or "asm". For a GPU it is
        "cuda", "metal", "webgpu" or "opencl", and no GPU is needed. The first is the default.
        """
        if not self.backend.edit:
            return self.executable.source(language)
        if language not in (None, self.backend.language):
            raise ValueError("An edited kernel has only the text that it was given.")
        return self.backend.edit

    def with_source(self, text: str) -> "Kernel":
        """A kernel that runs `text`, an edited copy of `source()`. This one stays as it is."""
        if self.is_model:
            advice = "mk.build(model, func=NAME).with_source(text)"
            raise TypeError(f"Edit one kernel at a time: {advice}.")
        if not isinstance(text, str) or len(text) > _MAX_SOURCE_CHARACTERS:
            limit = f"{_MAX_SOURCE_CHARACTERS:,} characters"
            raise TypeError(f"with_source takes a string of up to {limit}.")
        try:
            edited = self.backend.with_source(self.module, text)
            kernel = Kernel(self.module, self.name, edited, self.sanitize)
        except ValueError as error:
            finding = Finding("error", "The edited code does not compile.", str(error))
            raise KernelError([finding]) from None
        # Its own copies, since edited code can write to an input.
        return kernel.bind(**{self._declared[n].name: a.view() for n, a in self.bound.items()})

    def resources(self, arch: str | None = None) -> ResourceTable:
        """Registers, shared bytes and spills, from NVRTC. It needs the `cuda` extra, not a GPU."""
        return ResourceTable(self.executable.resources(arch))

    def prepare(self, arguments: Sequence[Any]) -> Call:
        """A call to study, which leaves a model's state as it was."""
        call = self._call(arguments)
        return replace(call, given=kept.for_a_trial(call.given))

    def _call(self, arguments: Sequence[Any]) -> Call:
        """Convert a call's arguments, and require that they fit the parameters."""
        self._require_count(len(arguments))
        given = []
        for param, value in zip(self.params, arguments, strict=False):
            if param.written and not (isinstance(value, np.ndarray) and value.flags.writeable):
                cause = f"The kernel writes {param.name}, so it needs a writable NumPy array."
                raise TypeError(cause)
            given.append(as_argument(param, value))
        given = self.with_bound(given)
        if self.is_model:
            symbolic = self._symbolic
            require_agreement([self._declared[n] for n in symbolic], [given[n] for n in symbolic])
            return Call(self.module, self._declared, given)
        # A GPU's program is specialised for all its scalars. The CPU's takes them as it runs.
        kinds = "iubf" if self.backend.is_gpu else "iub"
        pairs = zip(self._declared, given, strict=False)
        sizes = tuple(a.item() if p.scalar and a.dtype.kind in kinds else a.shape for p, a in pairs)
        if sizes not in self._sized:
            call = Call.of(self.module, given)
            for param, array in zip(call.params, given, strict=False):
                require_fit(param, array)
            self._sized[sizes] = replace(call, given=())
        return replace(self._sized[sizes], given=given)

    def _require_count(self, count: int) -> None:
        if count == self.input_count or (count == len(self.params) and not self.is_model):
            return
        inputs = ", ".join(map(str, self.params[: self.input_count]))
        takes = f"takes {self.input_count} inputs ({inputs})"
        if self.is_model:
            raise TypeError(f"The model {takes}, but got {count}.")
        every = f"all {len(self.params)} parameters"
        raise TypeError(f"The kernel {takes}, or {every}, but got {count}.")


def _compile(module: Module, name: str, backend: Backend, sanitize: bool) -> Guarded:
    program = guarded(module, backend, sanitize, name)
    can_crash = not backend.is_gpu and (backend.edit or calls_unknown_code(module))
    if sanitize and can_crash and not is_registered_here(module):
        program = Isolated(program, module, backend)
    program.compile()
    return program
