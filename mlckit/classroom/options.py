"""The options of `mlckit grade`, and which of them a folder of results remembers."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from mlckit.classroom.results.memory import Memory
from mlckit.classroom.runner.settings import new_seed


@dataclass(frozen=True, kw_only=True)
class Options:
    """None stands for an option that was not given."""

    paths: Sequence[Path]
    exercises: Sequence[str]
    chapter: str | None
    source: Path | None
    target: str | None
    seed: int | None
    timeout: float | None
    memory_mb: int | None
    jobs: int | None
    scheduler: str | None
    out: Path | None
    late_penalty: float | None
    gradebook: Path | None
    column: str | None
    scale: bool | None
    leaderboard: bool
    add: bool
    encoding: str | None
    groups: Path | None
    trust_submissions: bool

    def over(self, earlier: Memory | None) -> Memory:
        """What the last command left, with whatever this one gives in its place."""
        if self.add and not earlier:
            raise ValueError("--add needs --out, with the results of an earlier run in it.")
        if not self.paths and not earlier:
            raise ValueError("Name the submissions, or pass --out with an earlier run's results.")
        memory = earlier or Memory(seed=new_seed())
        if self.exercises or self.chapter is not None:  # the two together make one choice
            memory = replace(memory, exercises=tuple(self.exercises), chapter=self.chapter)
        given: dict[str, Any] = {}
        for name in {field.name for field in fields(Memory)} - {"exercises", "chapter"}:
            value = getattr(self, name, None)
            if value is not None:
                given[name] = str(value.resolve()) if isinstance(value, Path) else value
        return replace(memory, **given)
