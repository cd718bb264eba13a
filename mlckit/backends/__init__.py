"""Where programs run. `base.py` has the interface, and each device has a module or a folder.

This is the only place that turns a target's name into a backend.
"""

from typing import Any, Literal

import tvm

from mlckit.backends.base import Backend, Unavailable
from mlckit.backends.cpu.backend import Cpu
from mlckit.backends.cuda.backend import Cuda
from mlckit.backends.sim import Sim
from mlckit.backends.webgpu.backend import WebGpu
from mlckit.ir.cost import read_cost
from mlckit.ir.program import Program, isolated
from mlckit.text import listed

Family = Literal["cpu", "gpu"]

# The targets that a user can name. "gpu" takes the first GPU in this list that can be used.
BACKENDS: list[type[Backend]] = [Cpu, Cuda, WebGpu, Sim]


def resolve(target: Any) -> Backend:
    """The backend for a name or a `tvm.target.Target`. Raises Unavailable if it cannot be used."""
    if target != "gpu":
        return _backend_for(target).open(None if isinstance(target, str) else target)
    causes = []
    for backend in BACKENDS:
        if backend.is_gpu and not backend.simulated:
            try:
                return backend.open(None).as_any_gpu()
            except Unavailable as error:
                causes.append(error.cause)
    return Sim(note=f"This ran on the simulator ({causes[0]}).")


def family_of(target: Any) -> Family:
    """Whether a target is a CPU or a GPU. This works on a machine that lacks the device."""
    return "gpu" if target == "gpu" or _backend_for(target).is_gpu else "cpu"


def natural_target(program: Program) -> Family:
    """Return "gpu" for a program that binds loops to threads, and "cpu" for any other."""
    return "gpu" if read_cost(isolated(program)).threads else "cpu"


def _backend_for(target: Any) -> type[Backend]:
    if isinstance(target, tvm.target.Target):
        kinds = {backend.tvm_kind: backend for backend in BACKENDS if backend.tvm_kind}
        if target.kind.name not in kinds:
            known = listed(f'"{kind}"' for kind in kinds)
            raise ValueError(f'mlckit runs {known} targets, not "{target.kind.name}".')
        return kinds[target.kind.name]
    for backend in BACKENDS:
        if backend.name == target:
            return backend
    names = dict.fromkeys(["cpu", "gpu", *(backend.name for backend in BACKENDS)])
    known = ", ".join(f'"{name}"' for name in names)
    raise ValueError(f"Unknown target {target!r}. Use {known} or a tvm.target.Target.")
