"""Runs a lowered program: the host function, and each kernel that it launches.

Each function is compiled once to nested Python closures, which run every statement for all active
threads at once. A launch runs in batches of whole blocks, to bound its memory.
"""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from mlckit.core.arrays import arguments
from mlckit.core.report import Dim3, Launch, Traffic
from mlckit.gpu.lowered import footprints, read_functions
from mlckit.gpu.lowering import lower_to_simulate
from mlckit.gpu.records import (
    EXITS,
    WARP,
    Allocate,
    Barrier,
    Body,
    Declare,
    Evaluate,
    For,
    Function,
    If,
    KernelLaunch,
    Let,
    Place,
    Statement,
    Store,
    While,
)
from mlckit.gpu.simulator.expressions import DATA, LOOP, ExpressionCompiler, Thunk
from mlckit.gpu.simulator.machine import (
    BREAK,
    BY_NUMBER,
    CONTINUE,
    REVERSED,
    RUNS,
    Machine,
    Observer,
    Value,
)
from mlckit.gpu.simulator.memory import Memory
from mlckit.gpu.simulator.threads import Batch, Bug, LaunchShape, Mask, StopSimulation
from mlckit.gpu.simulator.values import convert, store_local
from mlckit.ir.kernels import ATOMICS, is_tirx
from mlckit.ir.program import Module
from mlckit.ir.records import Array
from mlckit.ir.signature import parameters

Action = Callable[[], object]
Launcher = Callable[[str, list[Value], LaunchShape], None]  # takes a kernel's name and arguments

_BATCH_THREADS = 2**14  # enough to hide Python's overhead, and few enough to stay in the cache
_BATCH_BYTES = 2**27
_WAVES = 3  # batches, run last to first, when atomics are tried in another order

Watcher = Callable[[int, LaunchShape], Observer | None]  # called with each launch's number


@dataclass
class Run:
    """The result of one simulated call."""

    arrays: list[Array]  # one for each parameter
    bugs: list[Bug] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    unwritten: dict[str, Array] = field(default_factory=dict)  # a mask by the output's name
    unread: list[Array] = field(default_factory=list)  # a mask for each input
    used_an_atomics_result: bool = False


class Simulator:
    """Runs one lowered program. Both the constructor and `run` may raise Unsupported."""

    def __init__(self, module: Module, lowered: Module, unroll: bool = True) -> None:
        self.params = parameters(module)
        self.footprints = footprints(lowered)
        if not is_tirx(module["main"]) and any(each.dynamic for each in self.footprints.values()):
            lowered = lower_to_simulate(module, unroll)
        self.functions = read_functions(lowered, module)

    @property
    def has_atomics(self) -> bool:
        return any(function.calls & ATOMICS for function in self.functions.values())

    def with_body(self, function: Function, body: Body) -> "Simulator":
        """Return a simulator for the same program, with one function's body replaced."""
        edited = copy.copy(self)
        edited.functions = self.functions | {function.text: replace(function, body=body)}
        return edited

    def run(
        self,
        given: Sequence[Array],
        inputs: int,
        watcher: Watcher | None = None,
        show_progress: Callable[[float], None] = lambda share: None,
        order: str = BY_NUMBER,
    ) -> Run:
        """Run the program on copies of its arguments.

        Args:
            given: The leading arguments. The others are allocated.
            inputs: How many leading arrays the program must not change.
            watcher: Supplies an observer for each launch.
            show_progress: Called with the fraction of a launch that is done.
            order: The order in which threads make their atomic updates.
        """
        run = Run(arguments(self.params, given))
        main = self.functions["main"]
        host = Machine(main, run.bugs)
        for position, (name, array) in enumerate(zip(main.params, run.arrays, strict=True)):
            memory = Memory(name, "global", array.reshape(-1), defined=position < len(given))
            host.memories[name] = memory
            memory.role = "input" if position < inputs else "output"
            memory.shape = array.shape
            if position < inputs:
                run.unread.append(np.full(array.shape, array.ndim > 0))
                memory.shadow.unread = run.unread[-1].reshape(-1)
            if array.ndim == 0:
                host.variables[name] = convert(array, array.dtype.name)

        kernels: dict[str, tuple[Machine, Action]] = {}

        def launch(name: str, values: list[Value], shape: LaunchShape) -> None:
            if name not in kernels:
                kernel = self.functions[name]
                machine = Machine(kernel, run.bugs, order if kernel.calls & ATOMICS else BY_NUMBER)
                kernels[name] = machine, StatementCompiler(machine, launch).body(kernel.body)
            machine, body = kernels[name]
            machine.begin_launch(watcher(len(run.launches), shape) if watcher else None)
            run.launches.append(self._launch(machine, body, values, shape, show_progress))
            run.used_an_atomics_result |= bool(machine.signals)

        with suppress(StopSimulation), np.errstate(all="ignore"):
            StatementCompiler(host, launch).body(main.body)()
            for name, param in list(zip(main.params, self.params, strict=True))[len(given) :]:
                memory = host.memories[name]
                if not memory.shadow.defined.all():
                    cells = memory.shadow.defined.reshape(*memory.shape, -1)
                    run.unwritten[param.name] = np.asarray(~cells.all(axis=-1))
        return run

    def _launch(
        self,
        machine: Machine,
        body: Action,
        values: list[Value],
        shape: LaunchShape,
        show_progress: Callable[[float], None],
    ) -> Launch:
        """Run one kernel over its grid in batches, and return its memory traffic."""
        function = machine.function
        footprint = self.footprints[function.text]
        passed = dict(zip(function.params, values, strict=True))
        buffers = {param: value for param, value in passed.items() if isinstance(value, Memory)}
        machine.variables |= {param: passed[param] for param in passed if param not in buffers}
        block_bytes = 1 + shape.slots * footprint.local.bytes + 10 * footprint.shared_bytes
        at_once = max(1, min(_BATCH_THREADS // max(1, shape.slots), _BATCH_BYTES // block_bytes))

        if machine.order != BY_NUMBER:
            at_once = max(1, min(at_once, math.ceil(shape.blocks / _WAVES)))
        firsts = range(0, shape.blocks if shape.threads else 0, at_once)

        for done, first in enumerate(firsts if machine.order == BY_NUMBER else firsts[::-1]):
            show_progress(done / len(firsts))
            machine.begin(Batch(shape, range(first, min(shape.blocks, first + at_once))))
            machine.memories = dict(buffers)
            if done == 0:
                for param in function.writes & buffers.keys():
                    buffers[param].shadow.watch(machine.batch, function.barriers, "global")
            body()
            for memory in machine.memories.values():
                machine.check_races(memory, "kernel" if memory.space == "shared" else "block")
        for memory in buffers.values():
            machine.check_races(memory, "kernel")
            memory.shadow.claims = {}
            memory.shadow.used_by = None
            memory.shadow.all_defined = bool(memory.shadow.defined.all())

        traffic = tuple(Traffic(*what, *totals) for what, totals in machine.counts.items())
        return Launch(
            function.text,
            shape.grid,
            shape.block,
            footprint.shared_bytes,
            footprint.local.bytes,
            traffic,
            machine.tensor_products,
        )


class StatementCompiler:
    """Compiles the statements of one function to closures that act on a Machine."""

    def __init__(self, machine: Machine, launch: Launcher) -> None:
        self.m = machine
        self.expr = ExpressionCompiler(machine)
        self.launch = launch
        self.has_exits = bool(machine.function.calls & EXITS)
        self._in_halves = False

    def body(self, statements: Body) -> Action:
        """Compile a sequence of statements.

        On a GPU, only barriers keep warps in step. So when atomics are tried in another order, half
        of a block's warps run each stretch between barriers before the other half start it.
        """
        if self.m.order == BY_NUMBER or self._in_halves:
            return self._in_lockstep(statements)
        actions = []
        for waits, group in groupby(statements, lambda each: bool(each.barriers - {"warp"})):
            stretch = tuple(group)
            is_free = not waits and any(statement.calls & ATOMICS for statement in stretch)
            actions.append(self._by_halves(stretch) if is_free else self._in_lockstep(stretch))
        return lambda: [action() for action in actions]

    def _by_halves(self, statements: Body) -> Action:
        """Compile statements to run for half of each block's warps, and then for the other half."""
        m = self.m
        declarations = (Allocate, Declare)
        declare = self._in_lockstep(tuple(s for s in statements if isinstance(s, declarations)))
        self._in_halves = True
        rest = self._in_lockstep(tuple(s for s in statements if not isinstance(s, declarations)))
        self._in_halves = False
        names = [statement.var.name for statement in statements if isinstance(statement, Let)]

        def run() -> None:
            declare()
            for name in names:
                m.variables.pop(name, None)
            outer = m.mask
            slots = m.batch.shape.slots
            warp = m.batch.warps
            goes_first = warp >= slots // WARP // 2 if m.order == REVERSED else warp % 2 == 1
            with m.only(goes_first):
                rest()
            theirs = {name: m.variables[name] for name in names if name in m.variables}
            m.mask = m.narrow(goes_first, False)
            rest()
            for name, value in theirs.items():
                if np.ndim(value):
                    m.variables[name] = np.where(goes_first, value, m.variables[name])
            self._resume(outer)

        return run

    def _in_lockstep(self, statements: Body) -> Action:
        """Compile statements to run one after another, each for all active threads."""
        m = self.m
        steps = [(statement, self._statement(statement)) for statement in statements]

        def run() -> None:
            for statement, action in steps:
                if not m.mask.count:  # every thread has left through an early exit
                    return
                m.trace.append(statement)
                if m.observer:
                    m.observer.on_statement(statement, m.mask)
                action()

        return run

    def _resume(self, outer: Mask, back_from: int = RUNS) -> None:
        """Restore the mask after a branch or loop, without the threads that exited early."""
        self.m.mask = outer
        if self.has_exits:
            self.m.resume(outer, back_from)

    def _statement(self, statement: Statement) -> Action:
        m = self.m
        match statement:
            case Store():
                return self._store(statement.place, self.expr(statement.value))
            case Evaluate():
                return self.expr(statement.call)
            case Let():
                return self._let(statement)
            case If():
                return self._if(statement)
            case For():
                return self._for(statement)
            case While():
                test = self.expr.untainted(statement.test)
                return self._repeat(test, self._iteration(statement.body), open_ended=True)
            case Allocate():
                if statement.space == "local":
                    self.expr.locals.add(statement.memory)
                return lambda: m.allocate(statement)
            case Declare():
                return lambda: m.declare(statement)
            case Barrier():
                return lambda: m.barrier(statement.scope)
        assert isinstance(statement, KernelLaunch)
        passed = [a if isinstance(a, str) else self.expr(a) for a in statement.arguments]
        sizes = {axis: self.expr(size) for axis, size in statement.sizes}

        def extents(index: str) -> Dim3:
            axes = (f"{index}.{axis}" for axis in "xyz")
            return tuple(_host_value(sizes[axis]()) if axis in sizes else 1 for axis in axes)

        return lambda: self.launch(
            statement.kernel,
            [m.memories[a] if isinstance(a, str) else _host_value(a()) for a in passed],
            LaunchShape(extents("blockIdx"), extents("threadIdx")),
        )

    def _store(self, place: Place, value: Thunk) -> Action:
        m = self.m
        if place.memory in self.expr.locals:
            index = self.expr.index(place, "writes")
            return lambda: store_local(m, place, index(), value())
        start, offset = self.expr.address(place, "writes")
        return lambda: m.store(place, start(), int(offset()), value())

    def _let(self, let: Let) -> Action:
        """Compile a variable's binding. The variable takes over the taint of its value."""
        m = self.m
        name = let.var.name
        value, self.expr.variables[name] = self.expr.compile(let.value)

        def bind() -> None:
            result = value()
            m.variables[name] = result.copy() if isinstance(result, np.ndarray) else result
            m.tainted_variables[name] = m.taint
            m.taint = None

        return bind

    def _if(self, branch: If) -> Action:
        """Compile a branch. If threads diverge, each side runs under its own mask."""
        m = self.m
        test = self.expr.untainted(branch.test)
        then = self.body(branch.then)
        otherwise = self.body(branch.otherwise)
        sides = [(True, then), (False, otherwise)] if branch.otherwise else [(True, then)]

        def run() -> None:
            holds = test()
            outer = m.mask
            if not isinstance(holds, np.ndarray):
                taken = then if holds else otherwise
                taken()
                return
            for wanted, side in sides if m.order == BY_NUMBER else reversed(sides):
                m.mask = m.narrow(holds, wanted)
                if m.mask.count:
                    side()
                m.mask = outer
            self._resume(outer)

        return run

    def _iteration(self, statements: Body) -> Action:
        """Compile one iteration of a loop.

        Threads that ran `continue` are active again after it.
        """
        m = self.m
        body = self.body(statements)

        def iteration() -> None:
            entered = m.mask
            body()
            m.resume(entered, CONTINUE)

        return iteration if self.has_exits else body

    def _for(self, loop: For) -> Action:
        """Compile a counted loop, as a plain Python loop if all threads have the same bounds."""
        m = self.m
        values = m.variables
        name = loop.var.name
        start = self.expr.untainted(loop.start)
        extent = self.expr.untainted(loop.extent)
        self.expr.variables[name] = LOOP | self.expr.depends(loop.start, loop.step)
        depends = self.expr.variables[name] | self.expr.depends(loop.extent)
        body = self._iteration(loop.body)
        step = self.expr(loop.step)
        stop = f"end of {name}"

        def uniform() -> None:
            first = start()
            outer = m.mask
            for values[name] in range(first, first + extent(), step()):
                body()
            self._resume(outer, BREAK)

        def advance() -> None:
            body()
            values[name] = values[name] + step()

        repeat = self._repeat(lambda: values[name] < values[stop], advance, bool(depends & DATA))

        def divergent() -> None:
            values[name] = start()
            values[stop] = values[name] + extent()
            repeat()

        return uniform if depends == LOOP else divergent

    def _repeat(self, test: Thunk, body: Action, open_ended: bool) -> Action:
        """Return a loop that runs until `test` fails in every thread.

        An `open_ended` loop depends on the data, so its iterations count towards the timeout.
        """
        m = self.m

        def run() -> None:
            outer = m.mask
            loop = m.trace[-1]
            m.open_loops += open_ended
            while m.mask.count and (inner := m.narrow(np.asarray(test()), True)).count:
                m.mask = inner
                if open_ended:
                    m.count_iteration()
                body()
                m.trace.append(loop)
            m.open_loops -= open_ended
            self._resume(outer, BREAK)

        return run


def _host_value(value: Value) -> Value:
    """Return the value of the host's only thread, as a scalar."""
    value = np.ravel(value)[0]
    return int(value) if value.dtype.kind == "i" else value
