"""What `mk.build` gives for a whole model."""

from collections.abc import Callable, Sequence
from typing import Any

from mlckit.checks import limits
from mlckit.checks.kernel import Kernel, as_argument
from mlckit.checks.model_job import in_function, unknown_functions
from mlckit.checks.trial import random_arrays
from mlckit.ir import models
from mlckit.ir import program as programs
from mlckit.ir.cost import read_cost
from mlckit.ir.program import Array, Module, Param
from mlckit.report import Finding, KernelError
from mlckit.runtime import vm
from mlckit.runtime.targets import Target, resolve
from mlckit.runtime.timing import Timer

MakeKernel = Callable[[Module, str, Target, bool], Kernel]


class ModelKernel(Kernel):
    """At each new shape, the first call goes kernel by kernel, so that each can guard itself."""

    def __init__(
        self, model: Module, name: str, target: Target, sanitize: bool, make: MakeKernel
    ) -> None:
        super().__init__(model, name, target, sanitize)
        if refusal := unknown_functions(model):
            raise KernelError([refusal])
        self._lowered = models.legalized(model, for_gpu=target.ran_on != "cpu")
        self._make, self._parts = make, dict[object, Kernel]()
        self._one_by_one = resolve("cpu") if target.ran_on == "cpu" else resolve("sim")
        self._stepwise = vm.Stepwise(self._lowered)
        self._flops: dict[object, float] = {}  # by the shapes that have been let through
        self._work = 0.0
        for kernel in programs.function_names(self._lowered):
            module = programs.isolate(self._lowered, kernel)
            # Refuse now what could never run here.
            if (
                target.ran_on != "cpu"
                or (cost := read_cost(module)).threads
                or limits.too_large_to_compile(cost)
            ):
                self._part(kernel, module)
        self._compiled = None if target.ran_on == "sim" else vm.Compiled(self._lowered, target)

    def read_parameters(self) -> tuple[Param, ...]:
        return models.parameters(self.module)

    def sample_inputs(self, seed: int) -> list[Array]:
        return random_arrays(models.sample_sizes(self.module), self.params, seed)

    def source(self, language: str | None = None) -> str:
        """The generated code of each kernel."""
        names = programs.function_names(self._lowered)
        parts = (self._part(name, programs.isolate(self._lowered, name)) for name in names)
        return "\n".join(
            f"// {p.name}\n{p.source(language) if language else p.source()}" for p in parts
        )

    def with_source(self, text: str) -> Kernel:
        raise TypeError("Edit one kernel at a time: mk.build(model, func=NAME).with_source(text).")

    def __call__(self, *arguments: Any) -> Any:
        inputs = self._inputs(arguments)
        is_new = self.sanitize and self._shapes(inputs) not in self._flops
        results = self._step_through(inputs) if is_new or not self._compiled else []
        results = self._compiled.run(inputs) if self._compiled else results
        return results[0] if len(results) == 1 else tuple(results)

    def prepare(self, arguments: Sequence[Any]) -> list[Array]:
        inputs = self._inputs(arguments)
        if self._shapes(inputs) not in self._flops:
            self._step_through(inputs)
        return inputs

    def timer(self, arrays: list[Array]) -> Timer:
        return self._compiled.timer(arrays) if self._compiled else super().timer(arrays)

    def flops(self, arrays: list[Array]) -> float:
        return self._flops[self._shapes(arrays)]

    def _inputs(self, arguments: Sequence[Any]) -> list[Array]:
        params = self.params[: self.input_count]
        if len(arguments) != len(params):
            listed = ", ".join(map(str, params))
            raise TypeError(
                f"The model takes {len(params)} inputs ({listed}), but got {len(arguments)}."
            )
        inputs, seen = list(map(as_argument, params, arguments)), dict[str, tuple[int, str]]()
        for param, array in zip(params, inputs, strict=True):
            for symbol, size in zip(param.shape, array.shape, strict=True):
                if isinstance(symbol, str) and symbol.isidentifier():
                    first, owner = seen.setdefault(symbol, (size, param.name))
                    if first != size:
                        raise ValueError(
                            f"{symbol} is {first} in {owner}, but {size} in {param.name}."
                        )
        return inputs

    @staticmethod
    def _shapes(arrays: Sequence[Array]) -> object:
        return tuple(array.shape for array in arrays)

    def _step_through(self, inputs: list[Array]) -> list[Array]:
        self.launches, self._work = (), 0.0
        results = self._stepwise.run(inputs, self._run_kernel)
        self._flops[self._shapes(inputs)] = self._work
        return results

    def _run_kernel(self, name: str, arrays: list[Array], count: int) -> Sequence[Array]:
        module = programs.specialize(programs.isolate(self._lowered, name), arrays)
        part = self._part(name, module)
        self._work += read_cost(module).flops
        if self.ran_on == "cuda" and limits.too_large_to_simulate(read_cost(module)):
            part = self._make(module, name, resolve("cuda"), self.sanitize)
        try:
            results = part(*(arrays[:count] if part.input_count == count else arrays))
        except KernelError as refusal:
            raise KernelError([in_function(name, f) for f in refusal.findings]) from None
        except (TypeError, ValueError) as error:
            raise KernelError([in_function(name, Finding("signature", str(error)))]) from None
        self.launches += part.launches
        outputs = list(results) if isinstance(results, tuple) else [results]
        outputs = outputs[count - len(arrays) :] if part.input_count == count else arrays[count:]
        if self._shapes(outputs) != self._shapes(arrays[count:]):
            message = (
                f"It gives {self._shapes(outputs)}, but its call expects "
                f"{self._shapes(arrays[count:])}."
            )
            raise KernelError([in_function(name, Finding("signature", message))])
        return outputs

    def _part(self, name: str, module: Module) -> Kernel:
        identity = name, programs.parameters(module)
        if identity not in self._parts:
            try:
                self._parts[identity] = self._make(module, name, self._one_by_one, self.sanitize)
            except KernelError as refusal:
                raise KernelError([in_function(name, f) for f in refusal.findings]) from None
        return self._parts[identity]
