"""Finds the input elements on which one output element depends, by perturbing the inputs.

The program and the reference are both treated as functions of arrays, so this works on any target.
The module also finds statements that make a reduction lose terms. Whatever reads or runs the
student's program does so in the worker.
"""

import itertools
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tvm import s_tir, tirx

from mlckit.core.check_job import Results, rerunner
from mlckit.core.checker import Comparison, shaped_like
from mlckit.core.comparison import is_float
from mlckit.core.jobs import RunRequest, reporting_own_errors, run_optional_job, supervised
from mlckit.ir.blocks import variables_by_equals
from mlckit.ir.findings import Finding
from mlckit.ir.nodes import (
    Dependencies,
    Node,
    Path,
    accumulates,
    constant,
    is_among,
    key,
    loads,
    placed,
    stores_in,
)
from mlckit.ir.printer import Printer
from mlckit.ir.program import Module, function_names, isolate, load
from mlckit.ir.records import Array

Masks = Sequence[Array]  # for each input, the elements that matter


Element = Callable[[Sequence[Array]], float]  # gives one output element, from all the inputs

SECONDS = 3.0  # CPU time for one search, so that a busy machine finds the same causes
_FEWEST_RUNS = 100  # a search is skipped if this many runs would not fit in its time
_MAX_CHANGES = 3000
_BRANCHES = 4
_MAX_RESOLVED = 128  # the largest box whose elements are also tested one by one


class _OutOfTime(Exception):
    """The search has used up its CPU time or its number of runs."""


def dependence(
    element: Element,
    inputs: Sequence[Array],
    fixed: Container[int],
    noise: float = 0,
    seconds: float = SECONDS,
) -> Masks | None:
    """Return a mask for each input, of the elements whose change affects `element`.

    The inputs at the positions in `fixed` are left alone. A relative change of at most `noise`
    counts as no change. Return None if the result is not repeatable or the search takes too long.
    """
    value = element(inputs)
    began = time.thread_time()
    is_repeatable = element(inputs) == value  # False for NaN
    if not is_repeatable or (time.thread_time() - began) * _FEWEST_RUNS > seconds:
        return None
    changes = itertools.count()

    def mask_of(position: int) -> Array:
        extremes = _extremes(inputs[position])

        def matters(where: Any) -> bool:
            if next(changes) > _MAX_CHANGES or time.thread_time() - began > seconds:
                raise _OutOfTime
            others = _changed_values(element, inputs, position, where, extremes)
            return any(
                not abs(other - value) <= noise * abs(value) for other in others if other != value
            )

        return _search(inputs[position].shape, matters)

    try:
        return [
            np.zeros(array.shape, bool)
            if position in fixed or not array.ndim
            else mask_of(position)
            for position, array in enumerate(inputs)
        ]
    except _OutOfTime:
        return None


def is_affected(element: Element, inputs: Sequence[Array], position: int, mask: Array) -> bool:
    """Return whether changing the masked elements of one input changes the result at all."""
    others = _changed_values(element, inputs, position, mask, _extremes(inputs[position]))
    value = element(inputs)
    return any(other != value for other in others)


@dataclass(frozen=True)
class DependenceRequest(RunRequest):
    """Asks the worker which input elements one output element depends on."""

    position: int  # of an output
    index: Sequence[int]  # of an element in it
    fixed: Sequence[int]  # the inputs to leave alone
    seconds: float  # the time limit of the search


def find_dependence(request: DependenceRequest) -> Iterator[Results]:
    """Yield a mask for each input, of the elements on which an output element depends."""
    run = rerunner(request)

    def element(inputs: Sequence[Array]) -> float:
        return float(run(inputs)[request.position][tuple(request.index)])

    with suppress(Exception):  # then there is no cause to give
        if masks := dependence(element, request.inputs, request.fixed, seconds=request.seconds):
            yield Results(masks)


@dataclass(frozen=True)
class Suspect:
    """A statement that loses part of a result, and so may explain wrong values."""

    evidence: str
    advice: str
    loses_terms: bool = False


def program_dependence(
    comparison: Comparison, position: int, index: tuple[int, ...]
) -> Masks | None:
    """Ask the worker on which input elements the program's value for an output element depends."""
    checker = comparison.checker
    inputs = checker.case.inputs  # unusual inputs can leave a result stuck at one value
    request = DependenceRequest(
        comparison.saved,
        checker.backend,
        inputs,
        position,
        index,
        [*comparison.case.fixed, *comparison.outputs.steering],
        SECONDS,
        sanitize=checker.sanitize,
        updated=checker.updated,
    )
    messages = supervised(checker.worker, find_dependence, request, checker.timeout)
    return shaped_like(inputs, list(messages))


def suspects_in(comparison: Comparison) -> list[Suspect]:
    """Ask the worker for the program's statements that lose part of a result."""
    checker = comparison.checker
    if checker.backend.edit:  # what ran is not this program
        return []
    messages = run_optional_job(checker.worker, find_suspects, comparison.request, checker.timeout)
    return [message for message in messages if isinstance(message, Suspect)]


def find_suspects(request: RunRequest) -> Iterator[Suspect | Finding]:
    """Yield the suspects of each kernel of a program. This runs in the worker."""
    module = load(request.saved)
    kernels = (isolate(module, name) for name in function_names(module))
    yield from reporting_own_errors(suspect for kernel in kernels for suspect in _suspects(kernel))


def _suspects(module: Module) -> Iterator[Suspect]:
    """Yield the statements that truncate a running sum, or lose some of its terms."""
    for name in _truncated_variables(module):
        effect = f"{name} starts as an integer, so every value that it is given loses its fraction."
        yield Suspect(effect, f"Start it as a float, as in {name} = T.float32(0).")
    body = module["main"].body
    depends = Dependencies(body)
    show = Printer()
    for store, path in placed(body, tirx.BufferStore):
        for depth, node in enumerate(path):
            if not isinstance(node, tirx.For) or constant(node.extent) == 1:
                continue
            if not (how := _how_lost(store, node, path[depth + 1 :], depends)):
                continue
            target = show.element(store.buffer, store.indices)
            value = show(store.value)
            loop = f"loop {node.loop_var.name}"
            if how == "overwritten":
                effect = f"Each iteration of {loop} overwrites {target}, "
                effect += "so only the last term is kept"
                advice = f"To add the terms up, write:  {target} = {target} + {value}"
                if len(_stores(body, store.buffer)) == 1:
                    advice += f"\nGive {target} a starting value first."
            elif how == "reset":
                effect = f"Each iteration of {loop} resets {target}, and wipes out the terms so far"
                in_block = any(isinstance(outer, s_tir.SBlockRealize) for outer in path[depth:])
                where = 'under "with T.init():"' if in_block else f"before {loop}"
                advice = f"Put that line {where}, so that it runs once."
            else:
                effect = "The update is under T.init, "
                effect += f"which runs in only the first iteration of {loop}"
                advice = 'Indent that line one level less, so that it comes after "with T.init():".'
            yield Suspect(f"{effect}:  {target} = {value}", advice, loses_terms=True)


def _truncated_variables(module: Module) -> Iterator[str]:
    """Yield the variables that start as integers, as in `s = 0`, and accumulate floats."""
    whole = {key(b) for b in variables_by_equals(module) if "int" in str(b.dtype)}
    for store in stores_in(module["main"].body):
        is_truncated = isinstance(store.value, tirx.Cast) and "float" in str(store.value.value.ty)
        if key(store.buffer) in whole and is_truncated and accumulates(store):
            yield str(store.buffer.name)


def _changed_values(
    element: Element, inputs: Sequence[Array], position: int, where: Any, extremes: list[Array]
) -> Iterator[float]:
    """Yield the element's value with part of one input replaced by each extreme in turn."""
    for extreme in extremes:
        changed = inputs[position].copy()
        changed[where] = extreme[where]
        yield element([*inputs[:position], changed, *inputs[position + 1 :]])


def _extremes(array: Array) -> list[Array]:
    """Return arrays far above and far below `array`, whose effect survives a max or a ReLU.

    Their elements differ from one another, since a softmax ignores a shift that all its inputs
    share.
    """
    if array.dtype.kind == "b":
        return [np.ones_like(array), np.zeros_like(array)]
    spread = 1 + np.random.default_rng(0).random(array.shape)
    reach = (abs(array.astype(float)).max(initial=0) or 1) * spread
    if is_float(array):
        factor = 2**7 if array.dtype == "float16" else 2**20  # even through a tiny weight
        with np.errstate(over="ignore"):
            return [(sign * factor * reach).astype(array.dtype) for sign in (1, -1)]
    limits = np.iinfo(array.dtype)
    ends = max(limits.min, -(2**62)), min(limits.max, 2**62)
    return [np.clip(sign * 3 * reach, *ends).astype(array.dtype) for sign in (1, -1)]


def _search(shape: tuple[int, ...], matters: Callable[[Any], bool]) -> Array:
    """Return the mask of the elements that matter, by narrowing down one axis at a time."""
    mask = np.zeros(shape, bool)
    box = [np.arange(size) for size in shape]
    if not mask.size or not matters(np.ix_(*box)):
        return mask

    def along(axis: int, indices: Array) -> list[int]:
        if len(indices) == 1:
            return [int(indices[0])]
        parts = np.array_split(indices, min(_BRANCHES, len(indices)))
        parts = [part for part in parts if matters(np.ix_(*box[:axis], part, *box[axis + 1 :]))]
        return [index for part in parts for index in along(axis, part)]

    for axis in range(len(shape)):
        box[axis] = np.array(along(axis, box[axis]), int)
    mask[np.ix_(*box)] = True
    if sum(len(indices) > 1 for indices in box) > 1 and mask.sum() <= _MAX_RESOLVED:
        for index in map(tuple, np.argwhere(mask)):
            mask[index] = matters(index)
    return mask


def _how_lost(
    store: Node, loop: Node, between: Path, depends: Dependencies
) -> Literal["overwritten", "reset", "under-init"] | None:
    """Return how a store loses terms when every iteration of `loop` writes the same element."""
    if key(loop.loop_var) in depends.of([store.buffer, *store.indices]):
        return None
    if any(isinstance(stmt, tirx.IfThenElse | tirx.While) for stmt in between):
        return None
    blocks = [stmt for stmt in between if isinstance(stmt, s_tir.SBlockRealize)]
    if any(constant(realize.predicate) is None for realize in blocks):
        return None
    varies = key(loop.loop_var) in depends.of(store.value)
    inits = [s for r in blocks if r.block.init for s in stores_in(r.block.init)]
    if any(map(store.same_as, inits)):
        return "under-init" if varies and _updates(store) else None
    reads = loads(loop.body, store.buffer)
    if not reads:
        return "overwritten" if varies else None
    updates = [s for s in _stores(loop.body, store.buffer) if _updates(s)]
    only_updates_read_it = len(reads) == len(updates)
    return "reset" if only_updates_read_it and not varies and not _updates(store) else None


def _stores(body: Node, buffer: Node) -> list[Node]:
    return [store for store in stores_in(body) if store.buffer.same_as(buffer)]


def _updates(store: Node) -> bool:
    """Return whether a store reads the element that it writes."""
    return is_among(store.indices, (load.indices for load in loads(store.value, store.buffer)))
