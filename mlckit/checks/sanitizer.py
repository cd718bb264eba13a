"""Runs a program with a test at every access, and puts what failed into words.

The tested program cannot write out of bounds or loop for ever, so it is safe in any process.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlckit.checks.evidence import element, unwritten_output
from mlckit.checks.limits import ENDS_A_RUN
from mlckit.ir.plain import PIPELINE, Unsupported
from mlckit.ir.program import Array, Module, parameters
from mlckit.ir.shadow import MAX_OPEN_TURNS, Sanitized, Site, add_tests
from mlckit.report import Finding, in_order
from mlckit.runtime import native
from mlckit.runtime.targets import resolve


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...]
    arrays: list[Array]  # the arguments after the run: what the loops mean, taken literally


def sanitize(
    module: Module,
    given: Sequence[Array],
    inputs: int,
    indices_only: bool = False,
    short: bool = False,
) -> Outcome:
    """`given` holds the leading arguments, of which the first `inputs` must stay unchanged.

    Raises `plain.Unsupported`.
    """
    params = parameters(module)
    tested = add_tests(module, inputs, indices_only)
    options = native.UNOPTIMISED if short else {"opt-level": 1}
    compiled = native.Compiled(tested.module, resolve("cpu"), PIPELINE, **options)

    def run(watch: int) -> tuple[list[Array], list[Array], Array]:
        arrays = native.arguments(params, given)
        extra = [_zeros(param.sizes, param.dtype) for param in tested.extra]
        for position, times in tested.write_times.items():
            if position < len(given):
                extra[times].fill(1)
        log = native.allocate([tested.log_size], "int64")
        log[0] = watch
        compiled.bind([*arrays, *extra, log])()
        return arrays, extra, log

    arrays, extra, log = run(watch=0)
    findings = []
    for site in _first_failures(tested, log):
        # A race is logged with the other turn's time. A second run tells which turn that was.
        rival_log = run(watch=site.read(log)[0])[2] if site.kind == "race" else log
        findings.append(Finding(site.kind, _explain(site, log, rival_log)))
    if not any(finding.kind in ENDS_A_RUN for finding in findings):
        for position, times in tested.write_times.items():
            if not extra[times].all():
                findings.append(unwritten_output(params[position].name, extra[times] == 0))
    return Outcome(in_order(findings), arrays)


def _zeros(shape: tuple[int, ...], dtype: str) -> Array:
    if "x" not in dtype:
        return native.allocate(shape, dtype)
    raise Unsupported(f"a buffer of {dtype} vectors")


def _first_failures(tested: Sanitized, log: Array) -> list[Site]:
    """One for each kind and buffer: the rest are nearly always the same mistake."""
    failures: dict[tuple[str, str], Site] = {}
    for site in tested.sites:
        if log[site.offset]:
            failures.setdefault((site.kind, site.name), site)
    return list(failures.values())


def _explain(site: Site, log: Array, rival_log: Array) -> str:
    _, index, values = site.read(log)
    who = f'Block "{site.block}"' if site.block else "The program"
    where = ", ".join(f"{loop}={value}" for loop, value in zip(site.loops, values, strict=True))
    evidence = f"At {where}:  {site.statement}" if where else f"In:  {site.statement}"
    cause, move = _cause_and_move(site, index, values, rival_log)
    eager = any(word in site.statement for word in (" and ", " or ", "T.Select"))
    if eager and site.kind in ("out-of-bounds", "division-by-zero"):
        move += " TVM can evaluate both sides of and, or and T.Select, so they guard nothing."
    return f"{who} {cause}.\n{evidence}\n{move}"


def _cause_and_move(site: Site, index: list[int], values: list[int], log: Array) -> tuple[str, str]:
    access = f"{site.verb} {element(site.name, index)}"
    if site.kind == "out-of-bounds":
        axis = int(np.argmax([not 0 <= i < int(n) for i, n in zip(index, site.shape, strict=True)]))
        culprit = site.indices[axis]
        if "[" in culprit.text:
            return (
                f"{access}, but {site.name} has shape {site.shape}",
                f"The index {culprit.text} comes from data. If that is an input, pass valid ones "
                "with inputs=.",
            )
        against = f"the extent of {_loops(culprit.loops)}" if culprit.loops else "that shape"
        return (
            f"{access}, but {site.name} has shape {site.shape}",
            f"Check the index {culprit.text} against {against}.",
        )
    if site.kind == "uninitialized-read":
        accumulates = site.statement.startswith(f"{site.name}[")
        return f"{access} before anything has written it", (
            "It holds whatever was in that memory. Give it a starting value first, as T.init does."
            if accumulates
            else f"Check that {site.name} is written earlier, and at every index that is read."
        )
    if site.kind == "race":
        depth, kind, other = next(
            (depth, kind, int(log[slot]))
            for depth, (kind, slot) in site.concurrent.items()
            if log[slot] != values[depth]
        )
        loop = site.loops[depth]
        also = "also " * (site.verb == site.other_verb)
        return (
            f"{access} when {loop}={values[depth]}, and iteration {loop}={other} {also}"
            f"{site.other_verb} it",
            f"Loop {loop} is {kind}, so those two have no order. "
            "Make it serial, or give each iteration its own element.",
        )
    if site.kind == "input-modified":
        return f"{access}, but {site.name} is an input", "Write to an output or a scratch buffer."
    if site.kind == "division-by-zero":
        divisor = site.indices[0].text
        return f"divides an integer by {divisor}, which is 0", "Guard it with T.if_then_else."
    if site.kind == "axis-extent":
        start, stop = map(int, site.shape)
        loops = site.indices[0].loops
        return (
            f"declares {site.name} to run from {start} to {stop - 1}, but it reaches {index[0]}",
            f"Make the axis's extent agree with {_loops(loops) if loops else 'its value'}, "
            "or skip the rest with T.where.",
        )
    return (
        f"was still looping after {MAX_OPEN_TURNS:,} turns",
        "Check that each turn brings the loop closer to its end.",
    )


def _loops(names: tuple[str, ...]) -> str:
    return f"loop {names[0]}" if len(names) == 1 else f"loops {', '.join(names)}"
