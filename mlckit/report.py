"""What a check found."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mlckit.display import Displayed
from mlckit.launches import Counters, Launch

Severity = Literal["error", "warning"]

UNFINISHED = ("error", "crash", "timeout", "too-large", "unsupported")
BLOCK_KINDS = ("axis-kind", "axis-extent")
WARNINGS = ("outdated-spelling", "redundant-work")

# Causes come before symptoms. A crash that follows a known fault is one of its symptoms.
KINDS = (
    "signature",
    *("thread-binding", "launch-limit"),
    *BLOCK_KINDS,
    *("out-of-bounds", "uninitialized-read", "race", "division-by-zero"),
    *("input-modified", "unwritten-output", "wrong-result"),
    *UNFINISHED,
    "requirement",
    *WARNINGS,
)


@dataclass(frozen=True)
class ElementMap:
    """Where an output is wrong, as rows of `x` (wrong) and `.` (right)."""

    caption: str
    rows: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Finding:
    """One fault. The message names it, gives the evidence, then the next move, a line each."""

    kind: str
    message: str
    map: ElementMap | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind!r} is not a kind of finding: {', '.join(KINDS)}")

    @property
    def severity(self) -> Severity:
        return "warning" if self.kind in WARNINGS else "error"

    def __repr__(self) -> str:
        return f"{self.kind}  " + self.message.replace("\n", "\n" + " " * (len(self.kind) + 2))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        """The reverse of `dataclasses.asdict`."""
        picture = data["map"] and ElementMap(data["map"]["caption"], tuple(data["map"]["rows"]))
        return cls(data["kind"], data["message"], picture)


class KernelError(RuntimeError):
    """A kernel was not built or not run, because of its `findings`."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__("\n".join(["The kernel cannot run.", *map(repr, findings)]))
        self.findings = tuple(findings)


def in_order(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Causes first, each finding once."""
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: KINDS.index(finding.kind)))


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """The outcome of `mk.check`."""

    findings: tuple[Finding, ...]
    ran_on: str
    notes: tuple[str, ...] = ()
    guilty_step: Displayed | None = None
    launches: tuple[Launch, ...] = ()  # as the simulator counted them
    seconds: float | None = None  # for one call on a real GPU

    @property
    def counters(self) -> Counters:
        return Counters.of(self.launches)

    @property
    def ok(self) -> bool:
        return all(finding.severity == "warning" for finding in self.findings)

    def __bool__(self) -> bool:
        # Without this, `assert mk.check(...)` could never fail.
        return self.ok
