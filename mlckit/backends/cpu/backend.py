"""The target "cpu"."""

import json
from dataclasses import dataclass
from typing import Any

import tvm

from mlckit.backends import limits
from mlckit.backends.base import (
    Backend,
    Call,
    Executable,
    Inspected,
    MachineCode,
    Proof,
    ShowProgress,
)
from mlckit.backends.cpu.native import UNOPTIMISED, CpuCode, this_processor
from mlckit.backends.cpu.proof import proof_of
from mlckit.backends.cpu.sanitizer import sanitize_call
from mlckit.backends.vm import VirtualMachine
from mlckit.ir.cost import read_cost
from mlckit.ir.program import Module, has_assertions
from mlckit.records.findings import KernelError


@dataclass(frozen=True, kw_only=True)
class Cpu(Backend):
    name = "cpu"
    is_gpu = False
    tvm_kind = "llvm"
    inspecting = "testing each access"

    language: str = "c"
    config: str  # the LLVM target, as JSON

    @classmethod
    def open(cls, target: Any) -> Backend:
        return cls(config=this_processor() if target is None else str(target))

    def admit(self, module: Module) -> None:
        cost = read_cost(module)
        if refusal := self.wrong_family(cost) or limits.too_large_to_compile(cost):
            raise KernelError([refusal])

    def proof(self, module: Module, given: int) -> Proof | None:
        return proof_of(module, given)

    def inspect(self, call: Call, show_progress: ShowProgress) -> Inspected:
        return sanitize_call(call, show_progress)

    def compile(self, module: Module, quickly: bool = False) -> MachineCode:
        if not quickly:
            return CpuCode(module, self.config)
        # TVM's passes all run, but not LLVM's. The arguments are known to fit.
        with tvm.transform.PassContext(config={"tirx.disable_assert": not has_assertions(module)}):
            return CpuCode(module, self.config, "default", **UNOPTIMISED)

    def compile_model(self, model: Module) -> Executable:
        return VirtualMachine(model, self.tvm_target(), tvm.cpu())

    def with_source(self, module: Module, text: str) -> Backend:
        from mlckit.backends.c import EditedC  # which builds on this class

        return EditedC.compiled_from(module, text, self.config)

    def tvm_target(self) -> Any:
        return tvm.target.Target(json.loads(self.config))
