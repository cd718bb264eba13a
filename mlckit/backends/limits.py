"""Refuses at once what would take too long or too much memory."""

from collections.abc import Sequence

from mlckit.ir.cost import Cost
from mlckit.records.findings import Finding
from mlckit.records.params import Array

MAX_ELEMENTS = 2**26  # in all buffers together
MAX_COPIES = 4096  # of statements, after unrolling and vectorizing
MAX_SANITIZED_STATEMENTS = 2 * 10**9
MAX_STATEMENTS = 10**11
MAX_TRACED_STATEMENTS = 3 * 10**8  # by `mk.accesses`
MAX_THREAD_STEPS = 10**6  # statements that one simulated thread runs
SHORT_RUN = 10**6  # statements; below this, optimising takes longer than it saves
TIMEOUT_SECONDS = 30.0  # for each stage of a check
REMOTE_SECONDS = 60.0  # for one call of a kernel that runs in another process, as on a real GPU
MAX_REMOTE_BYTES = 10**9  # in that call's arrays, which travel there


def rough_seconds(cost: Cost, simulated: bool) -> float:
    """About how long one run takes. It is a formula, so that no verdict depends on the clock."""
    if simulated:
        return 2e-3 + 3e-5 * cost.steps + 2e-8 * cost.statements
    return 1e-4 + 2e-9 * cost.statements


def _too_large(cause: str, advice: str = "Use a smaller size.") -> Finding:
    return Finding("too-large", cause, advice=advice)


def too_large_to_compile(cost: Cost) -> Finding | None:
    if cost.copies <= MAX_COPIES:
        return None
    where = f"loop {cost.widest_loop}" if cost.widest_loop else "the program"
    cause = f"Writing out {where} makes {cost.copies:,} statements; the limit is {MAX_COPIES:,}."
    return _too_large(cause, "Split the loop, and unroll or vectorize only the short inner part.")


def too_large_to_check(cost: Cost, sanitize: bool) -> Finding | None:
    if cost.elements > MAX_ELEMENTS:
        cause = f"The buffers hold {cost.elements:,} elements; a check allows {MAX_ELEMENTS:,}."
        advice = f"The largest is {cost.largest_buffer}. Check the program at a smaller size."
        return _too_large(cause, advice)
    limit = MAX_SANITIZED_STATEMENTS if sanitize else MAX_STATEMENTS
    if cost.statements > limit:
        fits = cost.statements <= MAX_STATEMENTS
        way_out = ", or pass sanitize=False to compare values only" if fits else ""
        cause = f"The loops run {cost.statements:,} statements; a check allows {limit:,}."
        return _too_large(cause, f"Check the program at a smaller size{way_out}.")
    return too_large_to_compile(cost)


def too_large_to_simulate(cost: Cost) -> Finding | None:
    if cost.steps > MAX_THREAD_STEPS:
        cause = f"One thread runs {cost.steps:,} statements; the simulator allows "
        advice = "Bind more of the loops to threads, or use a smaller size."
        return _too_large(f"{cause}{MAX_THREAD_STEPS:,}.", advice)
    if cost.statements > MAX_SANITIZED_STATEMENTS or cost.elements > MAX_ELEMENTS:
        return _too_large(
            f"The threads run {cost.statements:,} statements on {cost.elements:,} elements; the "
            f"simulator allows {MAX_SANITIZED_STATEMENTS:,} and {MAX_ELEMENTS:,}."
        )
    return None


def too_large_to_trace(cost: Cost) -> Finding | None:
    if cost.statements <= MAX_TRACED_STATEMENTS and cost.elements <= MAX_ELEMENTS:
        return None
    return _too_large(
        f"The loops run {cost.statements:,} statements on {cost.elements:,} elements; "
        f"tracing allows {MAX_TRACED_STATEMENTS:,} and {MAX_ELEMENTS:,}."
    )


def too_large_to_send(arrays: Sequence[Array]) -> Finding | None:
    if (total := sum(array.nbytes for array in arrays)) <= MAX_REMOTE_BYTES:
        return None
    limit = f"a call in another process allows {MAX_REMOTE_BYTES:,}"
    return _too_large(f"The arrays hold {total:,} bytes; {limit}.")
