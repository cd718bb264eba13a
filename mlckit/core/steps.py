"""`mk.show`, `mk.schedule` and `mk.steps`: the loops before and after each step of a schedule.

A Schedule from the kit is TVM's own, but remembers its first module. `replay.py` replays its trace
from there, and `changes.py` compares the nests around each primitive. `listing.py` draws them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

from markupsafe import Markup
from tvm import s_tir

from mlckit.core import parts
from mlckit.core.changes import Change, Facts, Mark, coloured_like, compare, sentence, unrecorded
from mlckit.core.display import Displayed, diff_lines, render
from mlckit.core.folding import rows_of_step
from mlckit.core.listing import Listing, NestPicture, Numbers, listing, nest_text
from mlckit.core.replay import Application, is_alike, replay, write_call
from mlckit.ir.nest import BlockRef, LoopRef, Operand, read_nest
from mlckit.ir.program import (
    Module,
    Program,
    as_module,
    function_names,
    graph_names,
    pick_function,
    script_of,
)
from mlckit.ir.records import Array, Axis, Loop, Nest, Statement

UNRECORDED = "# a change that is not in the trace"
_WRONG_START = (
    "Replaying this schedule's trace from `start` does not give its program. "
    "`start` must be the program that the Schedule was made from."
)
_MAKE_LOOPS_FROM_LOOPS = {"split", "fuse", "merge", "loop_partition"}


@dataclass(frozen=True)
class Details:
    """The extra tabs for one version of a function. `measure/step_details.py` fills them in."""

    order: dict[str, Array] | str | None = None  # when each element is first touched, or why not
    python: str | None = None
    code: dict[str, str] = field(default_factory=dict)  # by language
    # The part that measured these also draws them, when the stepper is displayed.
    draw_order: Callable[[dict[str, Array]], Sequence[object]] | None = None
    draw_chart: Callable[[Sequence["Step"]], str] | None = None
    seconds: float | None = None
    misses: int | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Step(Displayed):
    """One primitive, with the program before and after it."""

    number: int  # from 1
    primitive: str
    call: str
    sentence: str
    before: Module
    after: Module
    change: Change
    details: tuple[Details, Details] = (Details(), Details())  # before and after

    @property
    def func(self) -> str:
        return self.change.after.name

    def as_html(self) -> str:
        return _stepper((self,), 0, named=False)

    def as_text(self) -> str:
        change = self.change
        before, after = (nest_text(nest, _marks(self)) for nest in (change.before, change.after))
        return f"{self.number}. {self.call}\n   {self.sentence}\nbefore\n{before}\nafter\n{after}"


@dataclass(frozen=True, repr=False, eq=False)
class Steps(Displayed, Sequence[Step]):
    """The result of `mk.steps`: a sequence of steps, shown as a stepper."""

    steps: tuple[Step, ...]
    start: Listing
    opens_at: int = field(default=0, kw_only=True)

    def __len__(self) -> int:
        return len(self.steps)

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> "Steps": ...
    def __getitem__(self, index: int | slice) -> "Step | Steps":
        chosen = self.steps[index]
        return replace(self, steps=chosen, opens_at=0) if isinstance(chosen, tuple) else chosen

    def as_html(self) -> str:
        if not self:
            return self.start.as_html()
        return _stepper(self.steps, self.opens_at, named=len(self.start.nests) > 1)

    def as_text(self) -> str:
        lines = [f"{step.number}. {step.call}\n   {step.sentence}" for step in self]
        return "\n".join(lines) or "No steps yet."


class Schedule(Displayed, s_tir.Schedule):  # type: ignore[misc]
    """A `tvm.s_tir.Schedule` that keeps its first module as `start`, for replaying its trace."""

    __slots__ = ("start",)

    def __init__(self, mod: Module, **options: Any) -> None:
        super().__init__(mod, **options)
        self.start = self.mod
        if len(self.mod.functions) == 1:  # TVM picks a function only if it is called main
            for name in function_names(self.mod):
                self.work_on(name)

    def copy(self) -> "Schedule":
        twin = Schedule.__new__(Schedule)
        twin.__move_handle_from__(super().copy())
        twin.start = self.start
        return twin

    def as_html(self) -> str:
        steps = read_steps(self)
        return replace(steps, opens_at=len(steps) - 1).as_html()

    def as_text(self) -> str:
        steps = read_steps(self)
        return steps[-1].as_text() if steps else steps.start.as_text()


def show(program: Program, *, func: str | None = None) -> Any:
    """Show a program's loop nest, or a model's graph.

    Args:
        program: A PrimFunc, an IRModule, a Schedule or a list of TE tensors.
        func: One function of a module. By default, all are shown.

    Example:
        mk.show(mk.ops.matmul(128, 128, 128))
    """
    module = as_module(program)
    working = getattr(program, "func_working_on", None) is not None and func is None
    if graph_names(module) and func not in function_names(module) and not working:
        if func not in (None, *graph_names(module)):
            choices = ", ".join(map(repr, graph_names(module) + function_names(module)))
            raise ValueError(f"This module has no function {func!r}. It has: {choices}.")
        return parts.read_model(module, func or "main")
    if isinstance(program, Schedule):
        return current_listing(program, func)
    return listing(program, func)


def schedule(program: Program, *, func: str | None = None, **options: Any) -> Schedule:
    """Return a real `tvm.s_tir.Schedule` that also remembers its starting program.

    Args:
        program: A PrimFunc, an IRModule, a Schedule or a list of TE tensors.
        func: The function to work on, in a module that has several.
        **options: Passed to TVM's Schedule, such as `seed`.

    Example:
        sch = mk.schedule(mk.ops.matmul(128, 128, 128))
        i, j, k = sch.get_loops("C")
        sch.reorder(k, j)
    """
    sch = Schedule(as_module(program), **options)
    if func is not None or getattr(program, "func_working_on", None) is not None:
        sch.work_on(pick_function(program, func)[1])
    return sch


def steps(sch: Any, start: Program | None = None, *, show: str | Iterable[str] = ()) -> Steps:
    """Return a schedule's steps, which show the loop nest before and after each primitive.

    Args:
        sch: The schedule.
        start: Its starting program, if the Schedule was not made by `mk.schedule`.
        show: Extra tabs: any of "order", "python", "code" and "chart", or "all".

    Example:
        sch = mk.schedule(mk.ops.matmul(128, 128, 128))
        sch.split(sch.get_loops("C")[1], factors=[None, 8])
        mk.steps(sch)
    """
    found = read_steps(sch, start)
    return parts.with_details(found, show) if show else found


def current_listing(sch: Schedule, func: str | None = None) -> Listing:
    """Return a schedule's current program, in the colours that its stepper uses."""
    latest = {step.func: step.change.after for step in read_steps(sch)}
    plain = listing(sch, func)
    return Listing(tuple(latest.get(nest.name, nest) for nest in plain.nests), plain.script)


def read_steps(sch: s_tir.Schedule, start: Program | None = None) -> Steps:
    """Replay a schedule, and return its steps. `start` is for a Schedule made without the kit."""
    if not isinstance(sch, s_tir.Schedule):
        advice = "Make one with mk.schedule(program)."
        raise TypeError(f"Expected a Schedule, but got {type(sch).__name__}. {advice}")
    if sch.trace is None:
        raise ValueError("This Schedule keeps no trace. Make one with mk.schedule(program).")
    if start is None and isinstance(sch, Schedule):
        start = sch.start
    if start is None and sch.trace.insts:
        raise ValueError(
            "A plain TVM Schedule forgets the program it started from. Pass it as "
            "mk.steps(sch, start=program), or make the schedule with mk.schedule(program)."
        )
    module = as_module(sch if start is None else start)
    first = listing(module)
    nests = {nest.name: nest for nest in first.nests}
    steps: list[Step] = []
    played = replay(sch, module)
    if not played.is_faithful and not (isinstance(sch, Schedule) and module.same_as(sch.start)):
        raise ValueError(_WRONG_START)
    for number, applied in enumerate(played.applications, 1):
        name = _function_changed(applied, nests)
        steps.append(_step(number, applied, nests[name]))
        nests[name] = steps[-1].change.after
    if not played.is_faithful:
        last = steps[-1].after if steps else module
        for name in function_names(sch.mod):
            if name in nests and not is_alike(last[name], sch.mod[name]):
                change = compare(nests[name], read_nest(sch.mod, name))
                text = unrecorded(played.unplayed)
                steps.append(
                    Step(len(steps) + 1, "unrecorded", UNRECORDED, text, last, sch.mod, change)
                )
    return Steps(tuple(steps), first)


def newest_step(sch: Schedule, known: Nest) -> Step:
    """Return only the last step, which is quicker.

    `known` is the nest before it, for the colours.
    """
    played = replay(sch, sch.start)
    if not played.is_faithful:
        return read_steps(sch)[-1]
    applications = played.applications
    before = coloured_like(read_nest(applications[-1].before, known.name), known)
    return _step(len(applications), applications[-1], before)


def _function_changed(applied: Application, nests: dict[str, Nest]) -> str:
    """Return the name of the function that a primitive was applied to."""
    changed = [name for name in nests if not applied.before[name].same_as(applied.after[name])]
    if changed:
        return changed[0]
    # A primitive may change nothing, like a reorder into the present order.
    refs = applied.inputs.values()
    wanted = {ref.id for ref in refs if isinstance(ref, LoopRef | BlockRef)}
    return max(nests, key=lambda name: sum(row.id in wanted for row in nests[name].rows))


def _step(number: int, applied: Application, before: Nest) -> Step:
    """Make a step from a replayed primitive, and the nest before it."""
    after = read_nest(applied.after, before.name)
    given = _loops_among(applied.inputs, before.loops)
    change = compare(before, after, given if applied.primitive in _MAKE_LOOPS_FROM_LOOPS else ())
    known = dict(zip(before.loops, change.before.loops.values(), strict=True))
    names = {loop_id: loop.name for loop_id, loop in (after.loops | known).items()}
    call, arguments = write_call(applied, names)
    facts = Facts(
        change=change,
        loops=_loops_among(applied.inputs, known),
        blocks=[ref.name for ref in applied.inputs.values() if isinstance(ref, BlockRef)],
        new_loops=_loops_among(applied.outputs, after.loops),
        new_blocks=[ref.name for ref in applied.outputs.values() if isinstance(ref, BlockRef)],
        arguments=arguments,
    )
    text = sentence(applied.primitive, facts)
    return Step(number, applied.primitive, call, text, applied.before, applied.after, change)


def _loops_among(operands: dict[str, Operand], loops: dict[str, Loop]) -> list[Loop]:
    ids = [ref.id for ref in operands.values() if isinstance(ref, LoopRef)]
    return [loops[loop_id] for loop_id in ids if loop_id in loops]


def _stepper(steps: tuple[Step, ...], opens_at: int, named: bool) -> str:
    """Draw the stepper. `named` says to name the function in each step."""
    pieces = Numbers()
    chart = steps[0].details[0].draw_chart
    return render(
        "stepper.html",
        steps=steps,
        opens_at=opens_at,
        named=named,
        panes=[_panes(step, pieces) for step in steps],
        pieces=map(Markup, pieces),
        diffs=_script_diffs(steps),
        chart=chart and chart(steps),
    )


def _panes(step: Step, pieces: Numbers) -> dict[str, Markup]:
    """Draw a step's nest before and after, with the same rows visible in both."""
    nests = (step.change.before, step.change.after)
    marks = _marks(step)
    shown = rows_of_step(nests, marks)
    numbers = Numbers()
    before, after = (NestPicture(nest, marks, shown, numbers, pieces).html() for nest in nests)
    return {"Before": before, "After": after}


def _marks(step: Step) -> dict[str, Mark]:
    """Return a step's marks, without those inside a block that was added or removed as a whole."""
    marks = step.change.marks
    nests = (step.change.before, step.change.after)
    whole = tuple(f"{b.id} " for n in nests for b in n.blocks if marks.get(b.id) in ("new", "gone"))
    lines = (row for nest in nests for row in nest.rows if isinstance(row, Axis | Statement))
    implied = {row.id for row in lines if row.id.startswith(whole)}
    return {row_id: mark for row_id, mark in marks.items() if row_id not in implied}


def _script_diffs(steps: tuple[Step, ...]) -> list[list[str]]:
    """Return the diff of the TVMScript for each step."""
    scripts: dict[object, str] = {}  # one step's function is usually the next one's start

    def script(module: Module, name: str) -> str:
        printed = module[name] if name else module
        if printed not in scripts:
            scripts[printed] = script_of(module, name)
        return scripts[printed]

    return [
        diff_lines(script(s.before, s.func), script(s.after, s.func))
        if not isinstance(s.after, str)  # generated code has a tab of its own
        else []
        for s in steps
    ]
