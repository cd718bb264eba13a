"""The target "webgpu", which runs on the best adapter that wgpu finds.

TVM has no WebGPU runtime of its own. So the simulator runs the host function to list the launches,
and this module replays that list on the device. Only the device's worker process uses wgpu.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from mlckit.core.arrays import MARGIN, binding_of, on_device, overruns, with_margins
from mlckit.core.backend import EDITED, Backend, Call, Executable, Outcome, Unavailable
from mlckit.core.report import Dim3
from mlckit.core.timing import Timer
from mlckit.core.wire import DeviceFault
from mlckit.gpu import wgsl
from mlckit.gpu.backend import GpuCode, RealGpu, Sim, probe
from mlckit.gpu.lowered import footprints, read_host
from mlckit.gpu.probe import best_adapter
from mlckit.gpu.program import gpu_program
from mlckit.gpu.records import bytes_of
from mlckit.gpu.simulator.machine import Machine, Value
from mlckit.gpu.simulator.memory import Memory
from mlckit.gpu.simulator.run import StatementCompiler
from mlckit.gpu.simulator.threads import LaunchShape, StopSimulation
from mlckit.ir import program as programs
from mlckit.ir.findings import Finding, KernelError, Unsupported, naming_function
from mlckit.ir.program import Module, function_names, isolate
from mlckit.ir.records import Array, Param
from mlckit.ir.signature import parameters

Shader = tuple[Any, Any]  # a compute pipeline, and the layout of its bind group

_MESA_ITERATIONS = 65535  # Mesa's software driver silently leaves a loop after this many
_USE_ANOTHER_TARGET = (
    'That is WebGPU\'s limit, and not a bug in the program. Use target="sim" or "cuda".'
)


_WANTED_FEATURES = {"shader-f16", "timestamp-query"}
_HEADING = r"(?m)^// Function: (\w+)$"
_BINDING = r"@binding\((\d+)\)\s*var<\s*(uniform|storage)\s*(?:,\s*(\w+)\s*)?>"


_WORD = 4  # a buffer's size is a multiple of this many bytes
_MAX_TIMED_DISPATCHES = 2000  # in one submission


@dataclass(frozen=True)
class Dispatch:
    """One kernel launch, with its arguments."""

    kernel: str
    buffers: tuple[str, ...]  # the names of its buffer arguments, in order
    numbers: bytes  # its other arguments, four bytes each
    shape: LaunchShape


@dataclass(frozen=True)
class Plan:
    """All the launches of one call, in order, and the buffers and shaders that they need."""

    params: tuple[str, ...]  # the names of the program's parameters
    scratch: dict[str, int]  # the size in bytes of each intermediate buffer
    dispatches: list[Dispatch]
    shaders: dict[str, Shader]  # by kernel


@dataclass(frozen=True)
class WebGpu(RealGpu):
    """The backend for a WebGPU adapter."""

    name = "webgpu"
    tvm_kind = "webgpu"
    is_inexact = True

    language: str = "webgpu"
    in_software: bool = False

    @classmethod
    def open(cls, target: Any) -> Backend:
        adapter = cls(**probe("WebGPU"))
        if not adapter.in_software:
            return adapter
        return replace(adapter, timed_on="a software adapter, whose times are not a GPU's")

    def as_any_gpu(self) -> Backend:
        if self.in_software:
            raise Unavailable("WebGPU", "no GPU", f"Its only adapter, {self.card}, is software.")
        return super().as_any_gpu()

    def load(self, module: Module) -> Executable:
        return _WebGpuCode(module, self)

    def load_model(self, model: Module) -> None:
        for name in function_names(model):  # so that a refusal comes before the first call
            with naming_function(name):
                self.load(isolate(model, name))

    def admit(self, module: Module) -> None:
        gpu_program(module)  # the adapter's own limits wait until the simulator has checked it

    def with_source(self, module: Module, text: str) -> Backend:
        if not self.by_name:
            return Sim().with_source(module, text)
        return replace(self, note=EDITED, edit=text)


class ShaderError(ValueError):
    """wgpu refused a kernel. The message is wgpu's reason."""

    @property
    def construct(self) -> str:
        """A phrase for what wgpu refused, to complete the sentence "WebGPU cannot run ..."."""
        if unknown := re.search(r"no definition in scope for identifier: .(\w+)", str(self)):
            return f"the function T.{unknown[1].removesuffix('f')}"
        if "f16" in str(self) and "shader-f16" not in open_device().features:
            return "the type float16 on this adapter"
        reason = re.search(r"error: (.*)", str(self))
        return f'this program (wgpu says "{reason[1] if reason else " ".join(str(self).split())}")'


@contextmanager
def _device_errors_are_fatal() -> Iterator[None]:
    """Turn any error into a DeviceFault, which ends the worker, since the device may be lost."""
    try:
        yield
    except Exception as error:
        raise DeviceFault(" ".join(str(error).split())) from error


@cache
@_device_errors_are_fatal()
def open_device() -> Any:
    """Open the device once, with the adapter's own limits in place of WebGPU's low defaults."""
    adapter = best_adapter()
    features = _WANTED_FEATURES & adapter.features
    return adapter.request_device_sync(required_features=features, required_limits=adapter.limits)


class _WebGpuCode(GpuCode):
    """A function for WebGPU. WGSL needs constant sizes, so each set of sizes is compiled anew."""

    def __init__(self, module: Module, backend: WebGpu) -> None:
        super().__init__(module, backend)
        if any(param.is_symbolic or param.scalar for param in parameters(module)):
            with _reporting_unsupported():
                wgsl.lower(module)
        else:
            _compiled(programs.save(module), backend)

    def run(self, call: Call) -> Outcome:
        arrays = call.arrays()
        _BoundCall(_compiled(programs.save(call.module), self.backend), arrays).once()
        return Outcome(overruns(call.params, arrays), arrays)

    def timer(self, call: Call) -> Timer:
        run = _BoundCall(_compiled(programs.save(call.module), self.backend), call.arrays())
        run.seconds(1)  # a driver may compile at the first launch
        return run.seconds


def _past_a_limit(kind: str, cause: str, evidence: str = "") -> KernelError:
    """Make the error for a program that may be right, but that WebGPU cannot run."""
    return KernelError([Finding(kind, cause, evidence, _USE_ANOTHER_TARGET, is_device_limit=True)])


@contextmanager
def _reporting_unsupported() -> Iterator[None]:
    """Turn Unsupported into a KernelError that names what WebGPU cannot run."""
    try:
        yield
    except Unsupported as construct:
        raise _past_a_limit("unsupported", f"WebGPU cannot run {construct}.") from None


@lru_cache(maxsize=256)
@_reporting_unsupported()
def _compiled(saved: str, backend: WebGpu) -> Plan:
    """Plan a saved module's launches and compile its shaders. Raises KernelError."""
    module = programs.load(saved)
    lowered = wgsl.lower(module)
    params = parameters(module)
    plan = _plan_of(lowered, params)
    for cause in _over_the_limits(plan, lowered, params):
        raise _past_a_limit("launch-limit", cause, f"The adapter is {backend.card}.")
    if "llvmpipe" in backend.card and wgsl.max_loop_iterations(lowered) >= _MESA_ITERATIONS:
        raise Unsupported(
            f"over {_MESA_ITERATIONS:,} iterations of a thread's loops, on Mesa's software adapter"
        )
    texts = _split_kernels(backend.edit or wgsl.source(lowered))
    try:
        for name in sorted({dispatch.kernel for dispatch in plan.dispatches} - set(texts)):
            raise ShaderError(f"It must keep the line:  // Function: {name}")
        shaders = {name: _compile_shader(name, text) for name, text in texts.items()}
        return replace(plan, shaders=shaders)
    except ShaderError as error:
        if not backend.edit:
            raise Unsupported(error.construct) from None
        finding = Finding("error", "The edited code does not compile.", str(error))
        raise KernelError([finding]) from None


def _over_the_limits(plan: Plan, lowered: Module, params: Sequence[Param]) -> Iterator[str]:
    """Yield a sentence for each limit of the adapter that the program exceeds."""
    sizes = [math.prod(p.sizes) * bytes_of(p.dtype) + MARGIN for p in params]
    needs = [
        (max([*sizes, *plan.scratch.values()]), "bytes in a buffer", "storage-buffer-binding-size")
    ]
    for footprint in footprints(lowered).values():
        shared = footprint.shared_bytes
        needs.append((shared, "bytes of shared memory", "compute-workgroup-storage-size"))
    for each in set(plan.dispatches):
        needs += [
            (each.shape.threads, "threads a block", "compute-invocations-per-workgroup"),
            (len(each.buffers), "buffers in a kernel", "storage-buffers-per-shader-stage"),
            (each.shape.grid[1], "of blockIdx.y", "compute-workgroups-per-dimension"),
        ]
        for size, axis in zip(each.shape.block, "xyz", strict=True):
            needs.append((size, f"of threadIdx.{axis}", f"compute-workgroup-size-{axis}"))
    for need, what, name in needs:
        limit = open_device().limits[f"max-{name}"]
        if need > limit:
            yield f"The program needs {need:,} {what}; this WebGPU adapter allows {limit:,}."


def _plan_of(lowered: Module, params: Sequence[Param]) -> Plan:
    """Simulate the host function of a program with fixed sizes, and record its launches."""
    main = read_host(lowered)
    scratch = {}
    dispatches = []
    host = Machine(main, [])
    for name, param in zip(main.params, params, strict=True):
        host.memories[name] = Memory(name, "global", np.zeros(0, param.dtype), defined=False)

    def launch(kernel: str, arguments: list[Value], shape: LaunchShape) -> None:
        memories = [each for each in arguments if isinstance(each, Memory)]
        scratch.update({m.name: m.data.nbytes for m in memories if m.name not in main.params})
        numbers = (each for each in arguments if not isinstance(each, Memory))
        packed = b"".join((np.int32(n) if isinstance(n, int) else n).tobytes() for n in numbers)
        dispatches.append(Dispatch(kernel, tuple(m.name for m in memories), packed, shape))

    try:
        StatementCompiler(host, launch).body(main.body)()
    except StopSimulation:
        raise Unsupported("a launch that depends on the values in a buffer") from None
    return Plan(main.params, scratch, dispatches, {})


def _split_kernels(source: str) -> dict[str, str]:
    """Split the text of `kernel.source()` into one WGSL module for each kernel name."""
    parts = re.split(_HEADING, source)
    kernels = defaultdict[str, str](str)
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        kernels[name] += text
    return kernels


def _with_safe_names(text: str) -> str:
    """Prefix each variable's name, since WGSL reserves names such as `filter` and `max`."""
    names = set(re.findall(r"\b(?:let|var(?:<[^>]*>)?) (\w+) :", text))
    return re.sub(
        r"(?<![\w.@])\w+\b(?![(<])",
        lambda word: f"v_{word[0]}" if word[0] in names else word[0],
        text,
    )


def _compile_shader(name: str, text: str) -> Shader:
    """Compile one kernel, retrying with prefixed variable names. Raises ShaderError."""
    try:
        return _compile(name, text)
    except ShaderError:
        with _device_errors_are_fatal():  # a lost device refuses every kernel, even this one
            _compile("nothing", "@compute @workgroup_size(1) fn nothing() {}")
        with suppress(ShaderError):
            return _compile(name, _with_safe_names(text))
        raise


def _compile(name: str, text: str) -> Shader:
    """Create the compute pipeline for one WGSL module. Raises ShaderError."""
    import wgpu

    device = open_device()
    # Left to itself, wgpu would drop the bindings that the kernel does not use.
    kinds = {"uniform": "uniform", "read_write": "storage"}
    entries = [
        {
            "binding": int(number),
            "visibility": wgpu.ShaderStage.COMPUTE,
            "buffer": {"type": kinds.get(access or space, "read-only-storage")},
        }
        for number, space, access in re.findall(_BINDING, text)
    ]
    try:
        layout = device.create_bind_group_layout(entries=entries)
        pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": device.create_shader_module(code=text), "entry_point": name},
        )
    except wgpu.GPUError as error:
        raise ShaderError(str(error)) from None
    return pipeline, layout


class _BoundCall:
    """One call's arrays on the device, bound to the launches that use them."""

    @_device_errors_are_fatal()
    def __init__(self, plan: Plan, arrays: Sequence[Array]) -> None:
        self._device = open_device()
        self._arrays = arrays
        usage = "STORAGE|COPY_SRC"

        def upload(array: Array) -> Any:
            return self._device.create_buffer_with_data(data=with_margins(array), usage=usage)

        self._buffers = [on_device(array, "buffer", upload) for array in arrays]
        # WebGPU keeps each access inside its binding, so only the margin at the end can be reached.
        self._bindings = {
            name: {"buffer": buffer, "offset": MARGIN, "size": buffer.size - MARGIN}
            for name, buffer in zip(plan.params, self._buffers, strict=True)
        }
        for name, size in plan.scratch.items():
            scratch = self._device.create_buffer(
                size=max(1, math.ceil(size / _WORD)) * _WORD, usage=usage
            )
            self._bindings[name] = {"buffer": scratch}
        self._steps = [
            self._bind(each, *plan.shaders[each.kernel])
            for each in plan.dispatches
            if each.shape.blocks
        ]

    def _bind(self, dispatch: Dispatch, pipeline: Any, layout: Any) -> tuple[Any, Any, Dim3]:
        """Return the pipeline, the bind group and the workgroup counts for one launch."""
        # The kernel numbers its blocks along x and then z, and skips those past the last.
        width, height, depth = dispatch.shape.grid
        blocks = width * depth
        layers = math.ceil(blocks / self._device.limits["max-compute-workgroups-per-dimension"])
        numbers = (dispatch.numbers + np.uint32(blocks - 1).tobytes()).ljust(16, b"\0")
        uniform = self._device.create_buffer_with_data(data=numbers, usage="UNIFORM")
        resources = [*(self._bindings[name] for name in dispatch.buffers), {"buffer": uniform}]
        entries = [{"binding": n, "resource": resource} for n, resource in enumerate(resources)]
        group = self._device.create_bind_group(layout=layout, entries=entries)
        return pipeline, group, (math.ceil(blocks / layers), height, layers)

    @_device_errors_are_fatal()
    def once(self) -> None:
        """Run the launches, and copy back every array that is not a bound input."""
        self._device.queue.submit([self._encode(1).finish()])
        for array, buffer in zip(self._arrays, self._buffers, strict=True):
            if not binding_of(array):
                raw = with_margins(array)
                read = self._device.queue.read_buffer(buffer)
                raw[...] = np.frombuffer(read, np.uint8, raw.size)

    @_device_errors_are_fatal()
    def seconds(self, calls: int) -> float:
        """Return the time of `calls` calls, by the device's own clock if it has one."""
        timed = max(1, min(calls, _MAX_TIMED_DISPATCHES // max(1, len(self._steps))))
        if "timestamp-query" in self._device.features:
            seconds = self._device_seconds(timed)
            if seconds:
                return seconds * calls / timed
        commands = self._encode(timed).finish()
        began = time.perf_counter()
        self._device.queue.submit([commands])
        self._device.queue.read_buffer(self._buffers[0], 0, _WORD)  # this waits for the commands
        return (time.perf_counter() - began) * calls / timed

    def _device_seconds(self, calls: int) -> float:
        """Time calls with timestamp queries.

        Returns 0 if they are out of order, as WebGPU allows.
        """
        device = self._device
        stamps = device.create_query_set(type="timestamp", count=2)
        ends = {"beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
        encoder = self._encode(calls, timestamp_writes={"query_set": stamps, **ends})
        resolved = device.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
        encoder.resolve_query_set(stamps, 0, 2, resolved, 0)
        device.queue.submit([encoder.finish()])
        first, last = np.frombuffer(device.queue.read_buffer(resolved), np.uint64).tolist()
        return float(max(0, last - first) * _tick_seconds(device))

    def _encode(self, calls: int, **options: Any) -> Any:
        """Return a command encoder that holds the launches of `calls` calls."""
        encoder = self._device.create_command_encoder()
        commands = encoder.begin_compute_pass(**options)
        for pipeline, group, grid in self._steps * calls:
            commands.set_pipeline(pipeline)
            commands.set_bind_group(0, group)
            commands.dispatch_workgroups(*grid)
        commands.end()
        return encoder


def _tick_seconds(device: Any) -> float:
    """Return the length of the device's clock tick, which is not a nanosecond on every GPU."""
    from wgpu.backends.wgpu_native._ffi import lib

    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal)) * 1e-9
