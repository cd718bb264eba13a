"""Reads a refused schedule primitive from the traceback, and checks what its arguments refer to.

The rules here cover stale handles and unknown names. `scheduling.py` covers primitives whose
arguments exist, but whose transformation is not legal.
"""

import ast
import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from types import FrameType
from typing import Any

from tvm import s_tir

from mlckit.explanations import Mistake, Phase, rule, rules_in
from mlckit.explanations.site import Explanation, Site, frames, package_of, plain_lines, raw_reason
from mlckit.explanations.syntax import arguments_of, last_name, parts
from mlckit.ir.nest import is_handle, operand_of, read_nest
from mlckit.ir.program import function_names
from mlckit.ir.records import Axis, Block, Loop, Nest
from mlckit.text import listed, plural

_LABEL = re.compile(r"(?:s_tir|tirx)\.\w+#\d+")


_LABELLED = re.compile(
    rf"# ({_LABEL.pattern})\n(?:\s*(?:#.*|\^+)\n)*\s*(?:for (\w+)|with T\.sblock\(\"(.*?)\")"
)


_RESULTS = {"split": "one loop for each factor", "sample_perfect_tile": "n factors"}
_FETCH = {"loop": "sch.get_loops(block)", "block": "sch.get_sblock(name)"}


_REBUILD_LOOPS = ("compute_at", "reverse_compute_at", "compute_inline", "reverse_compute_inline")


_CONSUME_LOOPS = ("split", "fuse", "merge", "loop_partition")


class Attempt:
    """The subject of the scheduling rules: a call of a schedule primitive that TVM refused."""

    phase = Phase.SCHEDULE

    def __init__(self, error: Exception, frame: FrameType, callers: list[FrameType]) -> None:
        self.sch = sch = frame.f_locals["self"]
        self.primitive = frame.f_code.co_name
        self.parameters = inspect.signature(getattr(sch, self.primitive)).parameters
        self.arguments = {n: frame.f_locals[n] for n in self.parameters if n in frame.f_locals}
        self.callers = callers  # the frames outside TVM, innermost first
        steps = sch.trace.insts if sch.trace else ()
        self.history = [(re.sub(r"\B([A-Z])", r"_\1", s.kind.name).lower(), s) for s in steps]
        groups = (v if isinstance(v, list | tuple) else [v] for v in self.arguments.values())
        handles = [value for group in groups for value in group if is_handle(value)]
        self.stale_handles = [handle for handle in handles if _resolve(sch, handle) is None]

        # Choose the function that holds most of the loops and blocks given.
        wanted = {getattr(_resolve(sch, handle), "id", None) for handle in handles}
        working = getattr(sch.func_working_on, "name_hint", None)
        nests = [read_nest(sch.mod, name) for name in function_names(sch.mod)]
        self.nest = max(
            nests, key=lambda n: (sum(r.id in wanted for r in n.rows), n.name == working)
        )

        # TVM's reason refers to loops and blocks by labels, which its dump of the program defines.
        labels = {label: (loop, block) for label, loop, block in _LABELLED.findall(str(error))}

        def in_words(label: re.Match[str]) -> str:
            loop, block = labels.get(label[0], ("", ""))
            return loop or (f'"{block}"' if block else "(not named)")

        raw = raw_reason(error)
        self.message = "\n".join(plain_lines(_LABEL.sub(in_words, raw)))
        names = [labels[label][1] for label in _LABEL.findall(raw) if label in labels]
        # The blocks that the message names, and the loops among the arguments.
        self.named = [block for name in names for block in self.nest.blocks if block.name == name]
        self.loops = [row for row in map(self.row_of, handles) if isinstance(row, Loop)]
        # The block that the primitive was given, or else the first that TVM's message names.
        given = self.arguments.get("block")
        found = (b for b in self.nest.blocks if b.name == given or b is self.row_of(given))
        self.block: Any = next(iter([*found, *self.named]), None)

    def explain(self, mistake: Mistake | None) -> Explanation:
        """Lay out a mistake under the refused call. With no mistake, quote TVM's reason."""
        lines = self.message.splitlines()[:4]
        if mistake:
            lines = f"{mistake.cause}\n{mistake.advice}".splitlines()
        marked = frozenset(row.id for row in [*self.loops, *self.named, self.block] if row)
        return Explanation((self.headline, *lines), self.nest, marked, understood=bool(mistake))

    def row_of(self, value: object) -> Any:
        """Return the loop or block of the nest that a handle refers to, if any."""
        wanted = getattr(_resolve(self.sch, value), "id", None)
        return next((row for row in self.nest.rows if row.id == wanted), None)

    def reduce_axes(self, block: Block) -> list[Axis]:
        return [axis for axis in self.nest.axes(block) if axis.kind == "reduce"]

    def variable_for(self, handle: Any) -> str | None:
        """Return the name of the student's variable that holds a handle, if any."""
        for frame in (frame for frame in self.callers if package_of(frame) != "mlckit"):
            for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
                if not name.startswith("_") and is_handle(value) and value.same_as(handle):
                    return name
        return None

    def inside(self, loop: Loop) -> list[Block]:
        """Return the blocks inside a loop."""
        return [block for block in self.nest.blocks if loop.id in block.around]

    @property
    def headline(self) -> str:
        """A sentence that repeats the refused call, with the student's names for its loops."""
        glossary = []

        def spell(value: object) -> str:
            if isinstance(row := self.row_of(value), Loop):
                name = self.variable_for(value) or row.name
                if name != row.name:
                    glossary.append(f"{name} is loop {row.name}")
                return name
            if row:
                return f'"{row.name}"'
            if is_handle(value):
                return self.variable_for(value) or "…"
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(spell, value))}]"
            return f'"{value}"' if isinstance(value, str) else str(value)[:40]

        parts: list[str] = []
        for name, p in self.parameters.items():
            if p.kind is p.VAR_POSITIONAL:
                parts += map(spell, self.arguments[name])
            elif p.default is p.empty and name in self.arguments:
                parts.append(spell(self.arguments[name]))
        aside = f" ({', '.join(glossary)})" if glossary else ""
        return f"{self.primitive}({', '.join(parts)}) was refused{aside}."


def failed_primitive(error: Exception) -> Attempt | None:
    """Return the outermost call of a schedule primitive in an error's traceback, if any."""
    callers: list[FrameType] = []
    for frame in frames(error):
        sch = frame.f_locals.get("self")
        name = frame.f_code.co_name
        if package_of(frame) != "tvm":
            callers.insert(0, frame)
        elif isinstance(sch, s_tir.Schedule) and name[0] != "_" and hasattr(sch, name):
            return Attempt(error, frame, callers)
    return None


def _resolve(sch: Any, value: object) -> object:
    """Resolve a handle to its loop or block. Return None for a stale handle or another value."""
    with suppress(RuntimeError, ValueError, IndexError):
        return operand_of(sch, value) if is_handle(value) else None
    return None


def reduction_loops(nest: Nest, block: Block) -> list[Loop]:
    """Return the loops that drive a block's reduce axes, outermost first."""
    ids = {loop for axis in nest.axes(block) if axis.kind == "reduce" for loop in axis.loops}
    return [loop for loop in nest.loops_around(block) if loop.id in ids]


def quoted_names(blocks: Iterable[Block]) -> str:
    """List the names of some blocks for a message, as in `"Y" and "C"`."""
    return listed(dict.fromkeys(f'"{block.name}"' for block in blocks))


@rule(Phase.PYTHON, "to unpack|cannot unpack")
def miscounted_results(site: Site) -> Mistake | None:
    """Explain a primitive's result that is unpacked into the wrong number of names."""
    match site.statement:
        case ast.Assign([target, *_], ast.Call(ast.Attribute(owner, primitive), args)):
            sch = site.value(owner)
        case _:
            return None
    if site.inside or not isinstance(sch, s_tir.Schedule):
        return None
    names = plural(len(parts(target)), "name")
    if primitive == "get_loops" and args:
        given = args[0]
        block = site.value(arguments_of(given)[0] if last_name(given) == "get_sblock" else given)
        name = block if isinstance(block, str) else sch.get(block).name_hint
        copy = sch.copy()  # so that the student's trace gains no steps
        loops = [str(copy.get(loop).loop_var.name) for loop in copy.get_loops(name)]
        cause = (
            f'Block "{name}" has {plural(len(loops), "loop")}, {listed(loops)}, but there are '
            f"{names} on the left."
        )
        wanted = ", ".join(loops) if loops[1:] else f"({''.join(loops)},)"
        return Mistake(cause, "Give each loop a name.", site.statement, {target: wanted})
    if primitive in _RESULTS:
        result = _RESULTS[primitive]
    elif "NoneType" in site.message:
        result = "nothing"
    elif "non-iter" in site.message:
        result = "one thing"
    else:
        return None
    cause = f"{primitive} returns {result}, but there are {names} on the left."
    return Mistake(cause, "Assign as many names as it returns.", site.statement)


@rule(Phase.SCHEDULE, "no longer exists")
def stale_handle(at: Attempt) -> Mistake:
    """Explain a handle to a loop or a block that an earlier step has replaced."""
    handle = at.stale_handles[0]
    kind = "loop" if "loop" in at.message else "block"
    name = at.variable_for(handle)
    who = f"{kind} {name}" if name else f"that {kind}"
    born = next(
        n for n, (_, step) in enumerate(at.history) if any(map(handle.same_as, step.outputs))
    )
    how = ""
    for primitive, step in at.history[born:]:
        given = any(map(handle.same_as, filter(is_handle, step.inputs)))
        if given and primitive in _CONSUME_LOOPS:
            names = listed(filter(None, map(at.variable_for, step.outputs)))
            made = names or listed(row.name for row in map(at.row_of, step.outputs) if row)
            return Mistake(
                f"An earlier {primitive} consumed {who}, so it no longer exists.",
                f"Use the loops that {primitive} returned" + (f": {made}." if made else "."),
            )
        if given and primitive.endswith("inline"):
            return Mistake(
                f"An earlier {primitive} removed {who}.", "Schedule the block that it went into."
            )
        if primitive in _REBUILD_LOOPS:
            how = f", as {primitive} does"
    return Mistake(
        f"An earlier step has replaced {who}{how}.",
        f"Fetch it again with {_FETCH[kind]}. If you reran a cell, make a new schedule first.",
    )


@rule(Phase.SCHEDULE, "Cannot find corresponding")
def foreign_handle(at: Attempt) -> Mistake:
    """Explain a handle that belongs to another schedule."""
    kind = "loop" if "LoopRV" in at.message else "block"
    name = at.variable_for(at.stale_handles[0])
    who = f"The {kind} {name}" if name else f"That {kind}"
    return Mistake(
        f"{who} comes from another schedule. Each schedule knows only what it handed out itself.",
        f"Fetch it again from this one, with {_FETCH[kind]}, as you must after making a new "
        "schedule.",
    )


@rule(Phase.SCHEDULE, "Cannot find a block with the name: (.*)")
def no_such_block(at: Attempt, name: str) -> Mistake:
    names = [block.name for block in at.nest.blocks]
    if f"{name}_update" in names:
        return Mistake(
            f'After decompose_reduction, block "{name}" is called "{name}_update".',
            f'Use "{name}_update" for the update, and "{name}_init" for the init.',
        )
    close = get_close_matches(name, names, n=1) or [n for n in names if n.lower() == name.lower()]
    advice = (
        f'Did you mean "{close[0]}"?' if close else "Use the name in its T.sblock or te.compute."
    )
    if any(primitive.endswith("inline") for primitive, _ in at.history):
        advice += "\nA block that was inlined no longer exists."
    known = quoted_names(at.nest.blocks[:12]) or "none"
    return Mistake(f'There is no block "{name}". The blocks are {known}.', advice)


@rule(Phase.SCHEDULE, "`buffer_index` is required|Could not find buffer")
def no_such_buffer(at: Attempt) -> Mistake:
    block = at.block
    reads = "read" in at.primitive or "read regions" in at.message
    choices = [f"{n} for {name}" for n, name in enumerate(block.reads if reads else block.writes)]
    verb = "reads" if reads else "writes"
    return Mistake(
        f'Block "{block.name}" {verb} no such buffer. The index counts those that it {verb}, from '
        "0.",
        f"Use {', '.join(choices)}." if choices else f"It {verb} none.",
    )


RULES = rules_in(globals())
