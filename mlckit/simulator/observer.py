"""The base of whatever watches a simulated launch."""

from collections.abc import Sequence

from mlckit.records import kernels as k
from mlckit.simulator.memory import Memory, Pattern
from mlckit.simulator.storage import Copy
from mlckit.simulator.threads import Batch, Fault, Mask


class Observer:
    """Is told what a launch does. A subclass listens to what it needs."""

    def begins(self, function: k.Function, batch: Batch) -> None: ...

    def runs(self, statement: k.Statement, mask: Mask) -> None: ...

    def accesses_memory(
        self, memory: Memory, verb: str, statement: k.Statement, pattern: Pattern, offset: int
    ) -> None: ...

    def passes_barrier(self, statement: k.Statement, batch: Batch) -> None: ...

    def has_in_flight(self, copies: Sequence[Copy]) -> None: ...

    def finds(self, fault: Fault) -> None: ...
