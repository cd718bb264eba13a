"""`mk.playground`: apply primitives with a few clicks, and take the Python away afterwards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ipywidgets as w

from mlckit import display
from mlckit.backends import natural_target, resolve
from mlckit.checks.build import build
from mlckit.checks.check import check
from mlckit.checks.reference import Reference
from mlckit.ir.program import Program, as_module, pick_function
from mlckit.measure.bench import bench
from mlckit.notebook.live import Live, button, field, pane, refusal, row
from mlckit.notebook.moves import PRIMITIVES, Move, block_choices, loop_choices
from mlckit.records.nest import Nest
from mlckit.stepper.schedule import Schedule
from mlckit.stepper.steps import Step, listing, newest_step
from mlckit.views.page import render

_AXES = [f"{kind}.{axis}" for kind in ("threadIdx", "blockIdx", "vthread") for axis in "xyz"]
_REFUSALS = (RuntimeError, ValueError, TypeError, IndexError)


@dataclass(frozen=True)
class _State:
    sch: Schedule
    nest: Nest
    picture: display.Displayed
    move: Move | None = None


class Playground(Live):
    def __init__(self, program: Program, reference: Reference | None, func: str | None) -> None:
        module, self.func = pick_function(program, func)
        sch, start = Schedule(as_module(module)), listing(module, self.func)
        sch.work_on(self.func)
        self._states, self._now = [_State(sch, start.nests[0], start)], 0
        self._reference = reference

        self.primitive = field(w.Dropdown, "Primitive", options=list(PRIMITIVES))
        self.fields = {
            "block": field(w.Dropdown, "Block"),
            "loop": field(w.Dropdown, "Loop"),
            "other": field(w.Dropdown, "Then loop"),
            "factor": field(w.BoundedIntText, "Factor", "130px", value=8, min=1, max=2**20),
            "axis": field(w.Dropdown, "Axis", options=_AXES),
            "buffer": field(w.Dropdown, "Buffer"),
            "scope": field(w.Dropdown, "Scope", options=["local", "shared", "global"]),
        }
        for control in (self.primitive, self.fields["block"]):
            control.observe(lambda _: self._offer(), "value")
        self._undo, self._redo = button("Undo", self.undo), button("Redo", self.redo)
        self._back = button("Back to the loops", lambda: self._say(""))
        self.picture, self.message, self.code_box = pane(), pane(), w.HTML()
        apply = button("Apply", self.apply, button_style="primary")
        tests = button("Check", self.check), button("Time", self.time)
        actions = row(apply, self._undo, self._redo, *tests, self._back)
        choices = row(self.primitive, *self.fields.values())
        super().__init__(choices, actions, self.picture, self.message, self.code_box)
        self._redraw()

    @property
    def sch(self) -> Schedule:
        """The schedule so far, as a copy."""
        return self._state.sch.copy()

    @property
    def code(self) -> str:
        """A function that repeats the moves on a schedule of the same program."""
        lines = [] if self.func == "main" else [f"sch.work_on({self.func!r})"]
        for state in self._states[1 : self._now + 1]:
            assert state.move and isinstance(state.picture, Step)
            lines += [f"# {' '.join(state.picture.sentence.split())}", state.move.code]
        return "def schedule(sch):\n" + "".join(f"    {line}\n" for line in lines or ["pass"])

    @property
    def _state(self) -> _State:
        return self._states[self._now]

    def apply(self) -> None:
        """Make the move that the controls describe."""
        values = {name: self.fields[name].value for name in PRIMITIVES[self.primitive.value]}
        arguments = ([None, value] if name == "factor" else value for name, value in values.items())
        move = Move(self.primitive.value, tuple(arguments))
        try:
            if missing := [name for name, value in values.items() if value is None]:
                raise ValueError(f"This program has no {missing[0]} to choose.")
            sch = move.applied_to(self._state.sch)
            step = newest_step(sch, self._state.nest)
        except _REFUSALS as error:
            headline = f"{move.primitive} was refused, and nothing changed"
            self._say(refusal(headline, error))
            return
        self._now += 1
        self._states[self._now :] = [_State(sch, step.change.after, step, move)]
        self._redraw()

    def undo(self) -> None:
        self._now = max(0, self._now - 1)
        self._redraw()

    def redo(self) -> None:
        self._now = min(len(self._states) - 1, self._now + 1)
        self._redraw()

    def check(self) -> None:
        """Check against the reference, or else against the program as it was at the start."""

        def report() -> object:
            reference = self._reference or self._unscheduled
            return check(self._state.sch, reference, natural_target(self._state.sch))

        self._tell("The check could not run", report)

    def time(self) -> None:
        start, now = self._states[0].sch, self._state.sch
        alike = natural_target(start) == natural_target(now)
        entries = {"start": start, "now": now} if alike else {"now": now}
        self._tell("It could not be timed", lambda: bench(entries, natural_target(now), repeats=3))

    @cached_property
    def _unscheduled(self) -> Reference:
        start = self._states[0].sch
        kernel = build(start, resolve(natural_target(start)).for_testing().name)
        return lambda *inputs: kernel(*inputs)

    def _tell(self, failure: str, result: Callable[[], object]) -> None:
        self._say(render("prose.html", prose="Working…"))
        try:
            self._say(display.html(result()) or "")
        except KeyboardInterrupt:
            self._say(render("prose.html", prose="Interrupted. Nothing changed."))
        except Exception as error:  # the student's own reference can raise anything
            self._say(refusal(failure, error))

    def _say(self, html: str) -> None:
        """Show a message in the picture's place. With none, the picture comes back."""
        self.message.value = html
        self.message.layout.display = self._back.layout.display = None if html else "none"
        self.picture.layout.display = "none" if html else None

    def _redraw(self) -> None:
        nest = self._state.nest
        _set_options(self.fields["block"], list(block_choices(nest).values()))
        for name in ("loop", "other"):
            _set_options(self.fields[name], loop_choices(nest))
        self._offer()
        self._undo.disabled = self._now == 0
        self._redo.disabled = self._now == len(self._states) - 1
        self._say("")
        self.code_box.value = render("code.html", code=self.code)
        self.picture.value = f"{display.html(self._state.picture)}{render('wake.html')}"
        self._update_still()

    def _offer(self) -> None:
        """Show only the fields that this primitive asks for."""
        for name, control in self.fields.items():
            control.layout.display = None if name in PRIMITIVES[self.primitive.value] else "none"
        for block, (_, choice) in block_choices(self._state.nest).items():
            if choice == self.fields["block"].value:
                names = block.writes if self.primitive.value == "cache_write" else block.reads
                _set_options(self.fields["buffer"], [(name, n) for n, name in enumerate(names)])


def _set_options(dropdown: Any, options: list[tuple[str, Any]]) -> None:
    """Replace a dropdown's options, and keep its choice if that is still there."""
    label, labels = dropdown.label, [label for label, _ in options]
    dropdown.options = options
    dropdown.index = labels.index(label) if label in labels else 0 if options else None


@display.html.register
def _playground_html(playground: Playground) -> str:
    parts = display.html(playground._state.picture), playground.code_box.value
    return render("still.html", what="the playground", parts=parts)


display.text.register(Playground, lambda playground: playground.code)


def playground(
    program: Program, reference: Reference | None = None, *, func: str | None = None
) -> Playground:
    """Live controls for scheduling a program. The program that you pass is never changed."""
    return Playground(program, reference, func)
