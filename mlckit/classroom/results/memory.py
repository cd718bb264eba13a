"""What a folder of results remembers from one command to the next. It is kept in run.json."""

from dataclasses import dataclass, field

from mlckit.worker.sandbox.rules import DEFAULT_MEMORY_MB


@dataclass(frozen=True, kw_only=True)
class Memory:
    seed: int
    source: str | None = None  # like the other paths here, an absolute one
    exercises: tuple[str, ...] = ()
    chapter: str | None = None
    target: str = "cpu"
    timeout: float = 30.0
    memory_mb: int = DEFAULT_MEMORY_MB
    late_penalty: float = 0
    gradebook: str | None = None
    column: str | None = None
    scale: bool = False
    groups: str | None = None
    encoding: str | None = None
    # The version of each answer on the pages, by student and exercise; and the version for which
    # each row of overrides.csv was written. See `marked_answers`.
    shown: dict[str, dict[str, str]] = field(default_factory=dict)
    marked: dict[str, str] = field(default_factory=dict)
