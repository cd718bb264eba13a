"""`mk.build`: a function or a model, compiled for a backend and wrapped in a Kernel."""

import warnings
from typing import Any

from mlckit.backends import resolve
from mlckit.checks.kernel import Kernel
from mlckit.ir import lowering, models
from mlckit.ir.calls import opaque_calls
from mlckit.ir.program import Program
from mlckit.records.findings import KernelError
from mlckit.text import listed

_OWN_PASSES = "Your PassContext was not applied: a GPU's program gets TVM's default passes."


def build(
    program: Program, target: Any = "cpu", *, func: str | None = None, sanitize: bool = True
) -> Kernel:
    """Compile a program. Each call gives what the program computed, or raises KernelError.

    With `sanitize=False`, nothing is tested before a call, and a bug can end this process.
    """
    backend = resolve(target)
    if backend.is_gpu and lowering.in_custom_pass_context():
        warnings.warn(_OWN_PASSES, stacklevel=2)
    module, name = models.pick_entry(program, func)
    if sanitize and not backend.is_gpu and (calls := opaque_calls(module)):
        message = f"The sanitizer cannot see what happens inside {listed(sorted(calls))}."
        warnings.warn(f"{message} Only the kernel's own accesses are tested.", stacklevel=2)
    try:
        return Kernel(module, name, backend, sanitize)
    except KernelError as refusal:
        if not (stand_in := backend.stand_in(refusal.findings)):
            raise
    return Kernel(module, name, stand_in, sanitize)
