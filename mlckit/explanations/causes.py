"""Explains why a program's output is wrong.

A cause is shown only after it has been tested on this program and these values. Otherwise the
finding gives the evidence alone.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from typing import Any

import numpy as np

from mlckit.core.checker import Comparison
from mlckit.core.comparison import Mismatch, Outputs, TestCase, distance, is_float, wrong_values
from mlckit.explanations.dependence import (
    Element,
    Masks,
    dependence,
    is_affected,
    program_dependence,
    suspects_in,
)
from mlckit.ir.findings import Finding, element, first_marked, region_of, some_elements
from mlckit.ir.records import Array

_ONLY_SMALL_INTEGERS = (
    "It is right on integers up to 9, and these use more of their bits. Look for a sum or a "
    "product that overflows its type, and at which bits each cast, shift and mask keeps."
)
_BY_HAND = "Work out the first of these by hand, following the program step by step."
_ROUNDING = (
    "Run in float64, the same program is right, so a step rounds too much or overflows. "
    "Keep long sums and large values in a wider type."
)
_OVERFLOW = (
    "Run in float64, the same program is right, so a step overflows, or divides by a value that "
    "has underflowed to 0. Use a wider type, or bring the values into range first, as by taking "
    "off the largest before an exponential."
)
_MAX_SHOWN = 100  # input elements
_TOO_MANY = "The inputs behind these are too many to show. At a smaller size, mk.check shows them."
# The fewest wrong elements in which a pattern is unlikely to be a coincidence.
_MIN_PATTERN_SIZE = 4
_MAX_TRANSPOSED_RANK = 4
_FLOAT64_NOISE = 1e-6

Index = tuple[int, ...]


def explain_mismatch(
    case: TestCase, mismatch: Mismatch, outputs: Outputs, comparison: Comparison | None = None
) -> Finding:
    """Return the finding for wrong output values, with the best cause that they support.

    The causes are tried in this order: rounding, a pattern in the whole output, a statement that
    loses terms, and a dependence on the wrong input elements. The last two need a `comparison`,
    which lets the program be run again.
    """
    got = mismatch.got.astype(float)
    wrong = mismatch.wrong
    if mismatch.right_in_float64:
        advice = _ROUNDING if np.isfinite(got[wrong]).any() else _OVERFLOW
        return replace(wrong_values(mismatch), advice=advice)
    with np.errstate(all="ignore"):
        pattern = next(_patterns(mismatch, outputs.extremes), None)
    if pattern and wrong.sum() >= _MIN_PATTERN_SIZE:
        return replace(wrong_values(mismatch), advice=pattern)

    finding = wrong_values(mismatch, mismatch.workable)
    first = first_marked(mismatch.workable)[0]
    usual = comparison.checker.case if comparison else case
    wanted = _reference_dependence(usual, mismatch, outputs, first)
    found = None
    differences = []
    if (
        comparison
        and wanted
        and (found := program_dependence(comparison, mismatch.position, first))
    ):
        found = _without_rounding(_element_of(usual, mismatch, first), usual.inputs, wanted, found)
        for name, right, own in zip(outputs.input_names, wanted, found, strict=False):
            if right.shape == own.shape and (right != own).any():
                differences.append(_Difference(name, right, own))
    suspects = suspects_in(comparison) if comparison else []
    for suspect in suspects:
        if not suspect.loses_terms or found is None or any(d.missing.any() for d in differences):
            example = finding.evidence.splitlines()[0]
            return replace(
                finding, evidence=f"{example}\n{suspect.evidence}", advice=suspect.advice
            )

    lines = [finding.evidence, *_observations(mismatch)]
    if differences:
        lines += [each.evidence(element(mismatch.name, first)) for each in differences]
        advice = "\n".join(dict.fromkeys(each.advice() for each in differences))
        return replace(finding, evidence="\n".join(lines), advice=advice)
    if pattern and is_float(mismatch.got):  # a few integers fit a pattern too easily
        return replace(finding, advice=pattern)
    if found and any(map(np.any, found)):
        lines.append("The first depends on the right input elements, so check the arithmetic.")
    lines.append(_format_inputs(outputs.input_names, case.inputs, wanted))
    return replace(finding, evidence="\n".join(lines), advice=_BY_HAND, is_unexplained=True)


def explain_integer_overflow(mismatch: Mismatch, comparison: Comparison) -> Finding:
    """Return the finding for a program that is right only on small integers."""
    finding = wrong_values(mismatch)
    index = first_marked(mismatch.wrong)[0]
    needed = _reference_dependence(comparison.checker.case, mismatch, comparison.outputs, index)
    shown = _format_inputs(comparison.outputs.input_names, comparison.case.inputs, needed)
    return replace(finding, evidence=f"{finding.evidence}\n{shown}", advice=_ONLY_SMALL_INTEGERS)


@dataclass(frozen=True)
class _Difference:
    """The elements of one input that a wrong element should depend on, and does depend on."""

    name: str
    wanted: Array
    found: Array

    @property
    def missing(self) -> Array:
        return np.asarray(self.wanted & ~self.found)

    def evidence(self, output: str) -> str:
        wanted = some_elements(self.name, self.wanted)
        found = some_elements(self.name, self.found)
        return f"{output} should depend on {wanted}, but depends on {found}."

    def advice(self) -> str:
        """Say how the program's indexing of this input differs from the reference's."""
        name = self.name
        extra = self.found & ~self.wanted
        if not self.found.any():
            return f"Check the loops and conditions that should bring {name} into this element."
        if not extra.any():
            return f"It leaves out {some_elements(name, self.missing)}."
        if not self.missing.any():
            return f"It should leave out {some_elements(name, extra)}."
        wanted = np.argwhere(self.wanted)
        found = np.argwhere(self.found)
        for first, second in combinations(range(wanted.shape[1]), 2):
            swapped = found.copy()
            swapped[:, [first, second]] = found[:, [second, first]]
            if set(map(tuple, swapped)) == set(map(tuple, wanted)):
                return f"That is {name} transposed. Swap its indices on axes {first} and {second}."
        sides = zip(map(np.unique, wanted.T), map(np.unique, found.T), strict=True)
        differing = {n: pair for n, pair in enumerate(sides) if not np.array_equal(*pair)}
        if len(differing) != 1:
            return f"Check the indices of {name}."
        ((axis, pair),) = differing.items()
        right, own = (set(np.diff(indices)) for indices in pair)
        if len(right) == len(own) == 1 and right != own:
            steps = f"moves in steps of {min(own)}, and should move in steps of {min(right)}"
            return f"Check the stride: the index on axis {axis} of {name} {steps}."
        return f"Check the index on axis {axis} of {name}."


def _reference_dependence(
    case: TestCase, mismatch: Mismatch, outputs: Outputs, index: Index
) -> Masks | None:
    """Return masks of the input elements on which one element of the reference depends."""
    # In float64, its own rounding does not pass for a dependence.
    wide = [array.astype(float) if is_float(array) else array for array in case.inputs]
    inputs = wide if case.on(wide) else case.inputs
    value = _element_of(case, mismatch, index)
    return dependence(value, inputs, {*case.fixed, *outputs.steering}, _FLOAT64_NOISE)


def _format_inputs(names: Sequence[str], inputs: Sequence[Array], needed: Masks | None) -> str:
    """Format all the inputs if they are small, or else only the `needed` elements."""
    heading = "The inputs:"
    shown = [np.ones(array.shape, bool) for array in inputs]
    if needed and any(map(np.any, needed)) and sum(map(np.size, inputs)) > _MAX_SHOWN:
        heading = "The first of these comes from:"
        shown = [mask if mask.ndim else np.array(True) for mask in needed]
    if sum(map(np.count_nonzero, shown)) > _MAX_SHOWN:
        return _TOO_MANY
    lines = [heading]
    for n, (array, mask) in enumerate(zip(inputs, shown, strict=True)):
        name = names[n] if n < len(names) else f"Input {n + 1}"
        if mask.all():
            lines.append(f"{name}:  {_format_array(array)}")
        elif mask.any():
            lines.append(f"{some_elements(name, mask)}:  {_format_array(array[mask].squeeze())}")
    return "\n".join(lines)


def _patterns(mismatch: Mismatch, extremes: Sequence[str]) -> Iterator[str]:
    """Yield advice for each simple transformation that turns the output into the right one.

    `extremes` says which of "max" and "min" the program calls.
    """
    got = mismatch.got.astype(float)
    expected = mismatch.expected.astype(float)
    slack = mismatch.slack
    count = mismatch.wrong.sum()

    def is_right(repaired: Array, where: Any = ...) -> bool:
        return bool((distance(repaired, expected) <= slack)[where].all())

    for sign, kind, call, name in (
        (-1, "negative", "max", "maximum"),
        (1, "positive", "min", "minimum"),
    ):
        is_lost = sign * expected > 0
        if call in extremes and not got[is_lost].any() and not mismatch.wrong[~is_lost].any():
            suspects = f"a T.{call} with 0, or a {name} that starts at 0"
            yield f"Each {kind} result has become 0. Look for {suspects}."
    if count < 2 or (got == got.flat[0]).all() or (expected == expected.flat[0]).all():
        return
    orders = list(permutations(range(got.ndim))) if got.ndim <= _MAX_TRANSPOSED_RANK else []
    for order in orders[1:]:
        shape = [got.shape[axis] for axis in order]
        if is_right(got.reshape(shape).transpose(np.argsort(order))):
            swap = f"it has the axes in the order {order}. Swap the indices."
            yield f"The result is transposed: {swap}"
    if is_right(np.maximum(got, 0)):
        yield "Only the negative values are wrong, and they should be 0. Is a ReLU (T.max) missing?"
    if is_right(np.copysign(got, expected)):
        yield "The wrong elements have the right size but the opposite sign."
    if count < _MIN_PATTERN_SIZE:
        return
    factor = float(np.median(got[expected != 0] / expected[expected != 0]))
    if factor and is_right(got / factor):
        yield f"Every element is {factor:.4g} times what it should be."
    offset = float(np.median(got - expected))
    rounding = np.finfo("float32").eps * abs(offset) * is_float(mismatch.got)
    if (distance(got - offset, expected) <= slack + min(rounding, slack.max())).all():
        yield f"Every element is off by {offset:.4g}."
    for axis, size in enumerate(got.shape):
        for shift, kept in ((-1, slice(-1)), (1, slice(1, None))):
            inside = (*[slice(None)] * axis, kept)
            if size > _MIN_PATTERN_SIZE and is_right(np.roll(got, shift, axis), inside):
                yield (
                    f"The result is shifted by one along axis {axis}. "
                    "Check that index for a stray 1."
                )


def _observations(mismatch: Mismatch) -> Iterator[str]:
    """Yield observations about where the wrong elements lie and what values they have."""
    got = mismatch.got.astype(float)
    wrong = mismatch.wrong
    if wrong.sum() < 2:
        return
    if region := region_of(mismatch.name, wrong, filled=0.5):
        yield f"All the wrong elements lie in {region}."
    if np.isnan(got[wrong]).all():
        yield "They are all NaN, as comes of 0/0, the log or root of a negative, or an overflow."
    elif (got == got.flat[0]).all():
        yield f"Every element is {got.flat[0]:.4g}."


def _element_of(case: TestCase, mismatch: Mismatch, index: Index) -> Element:
    """Return a function that computes one element of the reference from the inputs."""

    def value(inputs: Sequence[Array]) -> float:
        if not (other := case.on(inputs)):
            return np.nan
        return float(other.expected[mismatch.position].reshape(mismatch.got.shape)[index])

    return value


def _without_rounding(
    reference: Element, inputs: Sequence[Array], wanted: Masks, found: Masks
) -> Masks:
    """Drop the program's extra dependences that the reference shares through rounding."""
    masks = []
    for position, (right, own) in enumerate(zip(wanted, found, strict=True)):
        extra = own & ~right
        is_rounding = extra.any() and is_affected(reference, inputs, position, extra)
        masks.append(own & right if is_rounding else own)
    return masks


def _format_array(array: Array) -> str:
    """Format an array on one line, with four significant digits."""
    values = array if array.dtype.kind in "iub" else array.astype(float)
    spellings = {"float": "{:.4g}".format, "int": str, "bool": str}
    text = np.array2string(values, sys.maxsize, separator=", ", formatter=spellings)  # type: ignore[arg-type]
    return " ".join(text.split())
