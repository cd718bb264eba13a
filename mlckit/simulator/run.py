"""Runs a lowered program: the host's statements, and each kernel that they launch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from mlckit.ir.by_hand import is_tirx, lines_as_written
from mlckit.ir.footprints import footprints
from mlckit.ir.lowered import read_functions
from mlckit.ir.lowering import lower_to_simulate
from mlckit.ir.program import Module
from mlckit.records import kernels as k
from mlckit.records.launches import Launch, Traffic
from mlckit.records.params import Array
from mlckit.simulator.expressions import convert
from mlckit.simulator.machine import Machine, Value
from mlckit.simulator.memory import Memory
from mlckit.simulator.observer import Observer
from mlckit.simulator.statements import Action, Statements
from mlckit.simulator.threads import Batch, Fault, Shape, Stop

_BATCH_THREADS = 2**14  # enough to hide Python's overhead, and few enough to stay in the cache
_BATCH_BYTES = 2**27

Watcher = Callable[[int, Shape], Observer | None]  # asked at each launch, with its number


@dataclass
class Run:
    faults: list[Fault] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    unwritten: dict[int, Array] = field(default_factory=dict)  # by the parameter's position
    unread: list[Array] = field(default_factory=list)  # a mask for each input
    excused_a_race: bool = False


class Simulator:
    """Runs a lowered program. Raises Unsupported, when it is made or when it runs."""

    def __init__(self, module: Module, lowered: Module) -> None:
        self.footprints = footprints(lowered)
        if not is_tirx(module["main"]) and any(each.dynamic for each in self.footprints.values()):
            lowered = lower_to_simulate(module)
        self.functions = read_functions(lowered, lines_as_written(module))

    def run(
        self,
        arrays: Sequence[Array],
        given: int,
        inputs: int,
        watcher: Watcher | None = None,
        show_progress: Callable[[float], None] = lambda share: None,
    ) -> Run:
        """Fills `arrays` in place. The first `given` hold values, and `inputs` must not change."""
        run, main = Run(), self.functions["main"]
        host = Machine(main, run.faults, None)
        for position, (name, array) in enumerate(zip(main.params, arrays, strict=True)):
            memory = Memory(name, "global", array.reshape(-1), defined=position < given)
            host.memories[name] = memory
            memory.role = "input" if position < inputs else "output"
            memory.shape = array.shape
            if position < inputs:
                run.unread.append(np.full(array.shape, array.ndim > 0))
                memory.unread = run.unread[-1].reshape(-1)
            if array.ndim == 0:
                host.variables[name] = convert(array, array.dtype.name)
        kernels: dict[str, tuple[Machine, Action]] = {}

        def launch(call: k.Call, arguments: list[Value], sizes: dict[str, int]) -> None:
            if call.kernel not in kernels:
                machine = Machine(self.functions[call.kernel], run.faults, None)
                compiled = Statements(machine, launch).body(machine.function.body)
                kernels[call.kernel] = machine, compiled
            machine, body = kernels[call.kernel]
            grid = tuple(sizes.get(f"blockIdx.{axis}", 1) for axis in "xyz")
            shape = Shape(grid, tuple(sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz"))
            machine.observer = watcher(len(run.launches), shape) if watcher else None
            done = self._launch(call.kernel, machine, body, arguments, shape, show_progress)
            run.launches.append(done)
            run.excused_a_race |= machine.excused_a_race

        with suppress(Stop), np.errstate(all="ignore"):
            Statements(host, launch).body(main.body)()
            for position, name in list(enumerate(main.params))[given:]:
                host.memories[name].retype(arrays[position].dtype)
                if not (defined := host.memories[name].defined).all():
                    run.unwritten[position] = ~defined.reshape(arrays[position].shape)
        return run

    def _launch(
        self,
        name: str,
        machine: Machine,
        body: Action,
        arguments: list[Value],
        shape: Shape,
        show_progress: Callable[[float], None],
    ) -> Launch:
        function, footprint = machine.function, self.footprints[name]
        passed = dict(zip(function.params, arguments, strict=True))
        buffers = {param: value for param, value in passed.items() if isinstance(value, Memory)}
        machine.variables |= {param: passed[param] for param in passed.keys() - buffers.keys()}
        machine.counts.clear()
        machine.tensor_products = 0
        del machine.trail[1:]
        block_bytes = 1 + shape.slots * footprint.local_bytes + 10 * footprint.shared_bytes
        at_once = max(1, min(_BATCH_THREADS // max(1, shape.slots), _BATCH_BYTES // block_bytes))

        for first in range(0, shape.blocks if shape.threads else 0, at_once):
            show_progress(first / shape.blocks)
            machine.begin(Batch(shape, range(first, min(shape.blocks, first + at_once))))
            machine.memories = dict(buffers)
            for param in function.writes & buffers.keys() if first == 0 else ():
                buffers[param].watch(machine.batch, function.barriers)
            body()
            for memory in machine.memories.values():
                machine.settle(memory, "kernel" if memory.space == "shared" else "block")
        for memory in buffers.values():
            machine.settle(memory, "kernel")
            memory.claims, memory.in_use = {}, False
            memory.all_defined = bool(memory.defined.all())

        traffic = tuple(Traffic(*what, *totals) for what, totals in machine.counts.items())
        on_chip = footprint.shared_bytes, footprint.local_bytes
        return Launch(name, shape.grid, shape.block, *on_chip, traffic, machine.tensor_products)
