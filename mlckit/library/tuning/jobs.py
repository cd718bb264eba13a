"""The part of tuning that runs in the worker, where a candidate can crash or hang in safety."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mlckit.checks import limits
from mlckit.checks.errors.explain import reason
from mlckit.checks.lint import bound_to_gpu
from mlckit.checks.simulation import GpuProgram
from mlckit.ir import program
from mlckit.ir.cost import read_cost
from mlckit.ir.program import Array
from mlckit.report import KernelError
from mlckit.runtime import native
from mlckit.runtime.cuda import device
from mlckit.runtime.targets import Target
from mlckit.runtime.timing import Timer, measure, python_timer

_SAMPLE_SECONDS, _SAMPLES, _FINAL_SAMPLES = 0.002, 5, 9
_LONG_SECONDS = 0.1  # one call of this length is timed well enough
_HOPELESS = 3  # times the leader's time: no need to know such a time exactly


@dataclass(frozen=True)
class _Ready:
    arrays: list[Array]
    call: Callable[[], object]
    timer: Timer


def _prepare(saved: str, inputs: list[Array], target: Target) -> _Ready:
    module = program.load(saved)
    arrays = native.arguments(program.parameters(module), inputs)
    if target.ran_on == "cuda":
        on_gpu = device.Compiled(GpuProgram(module).module)
        return _Ready(arrays, lambda: on_gpu.run(arrays), on_gpu.timer(arrays))
    cost = read_cost(module)
    if refusal := bound_to_gpu(cost) or limits.too_large_to_compile(cost):
        raise KernelError([refusal])
    compiled = native.Compiled(module, target)
    return _Ready(arrays, compiled.bind(arrays), compiled.timer(arrays))


def try_out(
    saved: str, inputs: list[Array], target: dict[str, str], to_beat: float | None
) -> Iterator[dict[str, Any]]:
    """Yields each stage as it begins, then the `outputs` and the `seconds`, or a `failure`."""
    try:
        yield {"stage": "compiling"}
        ready = _prepare(saved, inputs, Target(**target))
        yield {"stage": "running"}
        first = python_timer(ready.call)(1)
        if any(map(native.overran, ready.arrays)):
            yield {"failure": "out-of-bounds", "message": "It writes outside its arrays."}
            return
        yield {"stage": "being timed", "outputs": ready.arrays[len(inputs) :]}
        # On a GPU, the first call includes the copies.
        long = first > _LONG_SECONDS and target["ran_on"] == "cpu"
        yield {"seconds": first if long else _time(ready.timer, to_beat)}
    except Exception as error:  # TVM raises every kind of exception
        message = error.findings[0].message if isinstance(error, KernelError) else reason(error)
        yield {"failure": "error", "message": message}


def _time(timer: Timer, to_beat: float | None) -> float:
    """The least of a few samples, since whatever else the machine does only adds time."""
    once = max(min(timer(1), timer(1)), 1e-8)
    if to_beat is not None and once > max(_HOPELESS * to_beat, _SAMPLE_SECONDS):
        return once
    calls = math.ceil(_SAMPLE_SECONDS / once)
    return max(min(timer(calls) / calls for _ in range(_SAMPLES)), 1e-12)


def in_turns(
    saved: list[str], inputs: list[Array], target: dict[str, str]
) -> Iterator[list[float] | None]:
    """Yields None to show that it is alive, and at the end each program's median seconds."""
    timers = {}
    for number, each in enumerate(saved):
        timers[str(number)] = _prepare(each, inputs, Target(**target)).timer
        yield None
    yield [statistics.median(times) for times in measure(timers, _FINAL_SAMPLES).values()]
