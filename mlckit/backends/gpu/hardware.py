"""The base of a real GPU's backend, which keeps the driver out of the caller's process.

A driver fails in a process that was forked after it began, and a kernel's fault spoils its process
for good. So all device work runs in a spawned worker, which is replaced when it faults.
"""

import json
import subprocess
import sys
from abc import abstractmethod
from functools import cache
from typing import Any

from mlckit.backends.base import Backend, Executable, Unavailable
from mlckit.backends.gpu.base import Gpu, GpuCode
from mlckit.backends.models import registered_calls
from mlckit.backends.remote import Remote
from mlckit.backends.sim import Sim
from mlckit.ir.by_hand import is_tirx
from mlckit.ir.program import Module, function_names
from mlckit.worker.sandbox import inside

_PROBE_SECONDS = 60


class RealGpu(Gpu):
    """A subclass supplies `open`, which may call `probe`, and `load`."""

    @abstractmethod
    def load(self, module: Module) -> Executable:
        """Compile a function, in the device's process. Its runs raise DeviceFault for an error."""

    def load_model(self, model: Module) -> Executable | None:
        """The same for a whole model. With None, its kernels are called one by one."""
        return None

    def for_testing(self) -> Backend:
        return Sim(card=self.card, max_shared_bytes=self.max_shared_bytes)

    def compile(self, module: Module, quickly: bool = False) -> Executable:
        return (
            self.load(module) if _is_the_devices_process() else _InTheDevicesProcess(module, self)
        )

    def compile_model(self, model: Module) -> Executable | None:
        if any(is_tirx(model[name]) for name in function_names(model)):
            return None  # TVM builds a whole model with one pipeline, and TIRx needs its own
        if _is_the_devices_process():
            return self.load_model(model)
        return None if registered_calls(model) else _InTheDevicesProcess(model, self)


def _is_the_devices_process() -> bool:
    return inside.spawned and not inside.confined


def probe(device: str, script: str) -> dict[str, Any]:
    """The facts about a device that a script prints as JSON. Raises Unavailable.

    The script loads the driver and not TVM, so a machine without the device is soon told so.
    """
    facts = _facts(script)
    if "cause" in facts:
        raise Unavailable(device, facts["cause"], facts["advice"])
    return facts


@cache
def _facts(script: str) -> dict[str, Any]:
    if inside.confined:
        return {"cause": "no GPU", "advice": "The grader's sandbox has none."}
    try:
        run = subprocess.run([sys.executable, script], capture_output=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return {"cause": "the driver fails", "advice": f"It gave no answer in {_PROBE_SECONDS} s."}
    if run.returncode:
        lines = run.stderr.decode(errors="replace").splitlines()
        advice = lines[-1] if lines else f"Loading it gives exit status {run.returncode}."
        return {"cause": "the driver fails", "advice": advice}
    return dict(json.loads(run.stdout.splitlines()[-1]))


class _InTheDevicesProcess(Remote, GpuCode):
    def __init__(self, module: Module, backend: RealGpu) -> None:
        Remote.__init__(self, module, backend)
        GpuCode.__init__(self, module, backend)
        self.compile()
