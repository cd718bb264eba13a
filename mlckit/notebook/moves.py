"""The playground's moves: what can be chosen, how it is applied, and the Python that repeats it."""

from dataclasses import dataclass

from mlckit.ir.recording import Schedule
from mlckit.ir.records import Nest

# For each primitive, what it asks for.
PRIMITIVES = {
    "split": ("loop", "factor"),
    "fuse": ("loop", "other"),
    "reorder": ("loop", "other"),
    "parallel": ("loop",),
    "vectorize": ("loop",),
    "unroll": ("loop",),
    "bind": ("loop", "axis"),
    "cache_read": ("block", "buffer", "scope"),
    "cache_write": ("block", "buffer", "scope"),
    "compute_at": ("block", "loop"),
    "reverse_compute_at": ("block", "loop"),
    "compute_inline": ("block",),
    "reverse_compute_inline": ("block",),
    "decompose_reduction": ("block", "loop"),
}


@dataclass(frozen=True)
class LoopChoice:
    """Loop names can collide, so a loop goes by a block inside it and its position."""

    block: str
    position: int


@dataclass(frozen=True)
class Move:
    primitive: str
    arguments: tuple[LoopChoice | str | int | list[int | None], ...]

    def applied_to(self, sch: Schedule) -> Schedule:
        """A new schedule, so that a refusal leaves `sch` as it was."""
        twin = sch.copy()
        getattr(twin, self.primitive)(
            *(
                twin.get_loops(a.block)[a.position] if isinstance(a, LoopChoice) else a
                for a in self.arguments
            )
        )
        return twin

    @property
    def code(self) -> str:
        def spell(argument: object) -> str:
            if isinstance(argument, LoopChoice):
                return f"sch.get_loops({argument.block!r})[{argument.position}]"
            return repr(argument)

        return f"sch.{self.primitive}({', '.join(map(spell, self.arguments))})"


def loop_choices(nest: Nest) -> list[tuple[str, LoopChoice]]:
    """Each loop once, with a label."""
    choices: dict[str, tuple[str, LoopChoice]] = {}
    for block in nest.blocks:
        earlier = nest.rows[: nest.rows.index(block)]
        # `get_loops` stops at an enclosing block.
        depth, loops = block.depth, list[str]()
        for row in reversed(earlier):
            if row.depth < depth:
                if row.id not in block.around and row in nest.blocks:
                    break
                depth, loops = row.depth, [row.id, *loops] if row.id in block.around else loops
        for position, loop in enumerate(nest.loops[i] for i in loops):
            label = f"{loop.name} ({loop.extent}) around {block.name}"
            choices.setdefault(loop.id, (label, LoopChoice(block.name, position)))
    return list(choices.values())
