"""Findings for the bugs that show in a program's text or signature, whatever its inputs.

The facts come from `ir/blocks.py`, and this module puts them into words.
"""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

from mlckit.ir import blocks
from mlckit.ir.blocks import variables_by_equals
from mlckit.ir.findings import Finding
from mlckit.ir.program import Module, outside_calls
from mlckit.ir.records import Array, Param, Shape, describe
from mlckit.text import plural

# TVM accepts any key in silence, and acts only on those that it knows.
_KEYS = (
    "global_symbol",
    "s_tir",
    "target",
    "op_pattern",
    "layout_free_buffers",
    "calling_conv",
    "tirx.noalias",
    "tirx.is_scheduled",
    "tirx.is_entry_func",
    "tirx.is_global_func",
    "tirx.is_host_func",
    "tirx.script_parsing_detect_access",
    "tirx.manifest_shared_memory_local_stage",
    "pragma_auto_unroll_max_step",
    "pragma_unroll_explicit",
    "pragma_import_llvm",
    "pragma_import_c",
    "pragma_unroll",
    "pragma_loop_partition_hint",
    "software_pipeline_stage",
    "software_pipeline_order",
    "software_pipeline_async_stages",
    "buffer_dim_align",
    "double_buffer_scope",
    "auto_copy",
    "schedule_rule",
)


_CHECK_ONE = "Check its shape and dtype, and the order of the parameters."


def stores_nothing(module: Module) -> Finding | None:
    """Return a finding for a line with `==` in place of `=`.

    This comes before any run, which would blame the line for reading what it was meant to write.
    """
    for target, value in blocks.comparisons_for_stores(module):
        cause = f"{target} is compared with ==, which stores nothing."
        return Finding("unwritten-output", cause, advice=f"Write:  {target} = {value}")
    return None


def lint(module: Module) -> Iterator[Finding]:
    """Yield the findings for wrong axis declarations, outdated spellings and redundant work."""
    variables = [str(buffer.name) for buffer in variables_by_equals(module)]
    yield from (_axis_kind(axis, variables) for axis in blocks.misdeclared_axes(module))
    for axis, loop, number in blocks.swapped_axes(module):
        yield Finding(
            "axis-extent",
            f"Axis {axis} has the extent {loop} and the value {number}.",
            advice="Swap the two: in T.axis.spatial and T.axis.reduce, the extent comes first.",
        )
    yield from _misspelt_keys(module)
    for name in (n for n in blocks.unschedulable_buffers(module) if n not in variables):
        yield Finding(
            "outdated-spelling",
            f"{name} is made with T.alloc_buffer, which schedules now take for an output.",
            advice="Write T.sblock_alloc_buffer for a buffer that blocks share.",
        )
    yield from map(_redundant_work, blocks.reruns(module))


def cautions(module: Module) -> Iterator[str]:
    """Yield a note for each declaration that does no harm yet, but would mislead a schedule."""
    for read in blocks.hidden_reads(module):
        if read.own_result:
            yield (
                f'Block "{read.block}" needs {read.element} from another of its iterations, '
                "yet declares them independent. Reordering its loops can break it."
            )
        else:
            yield f'Block "{read.block}" reads {read.element}, which its T.reads leaves out.'


def calls_out(module: Module, allowed: Sequence[str]) -> Finding | None:
    """Return a finding if the program calls an outside function that is not allowed."""
    if not (names := sorted(outside_calls(module) - set(allowed))):
        return None
    return Finding(
        "requirement",
        f"The program calls out to {', '.join(names)}, which this exercise does not allow.",
        advice="Compute the result in the program's own loops.",
    )


def _axis_kind(found: blocks.MisdeclaredAxis, variables: Sequence[str]) -> Finding:
    """Make the finding for an axis of the wrong kind. `variables` are the names from `x = ...`."""
    if (name := found.target.removesuffix("[0]")) in variables:
        return Finding(
            "axis-kind",
            f'Block "{found.block}" keeps its result in {name}, which every {found.axis} shares.',
            advice=f"Keep it in the element that {found.axis} picks, and start that in T.init.",
        )
    declares = f'Block "{found.block}" declares {found.axis}'
    if found.declared == "reduce":
        return Finding(
            "axis-kind",
            f"{declares} as a reduction, but {found.axis} chooses which element is written.",
            f"In:  {found.statement}",
            f'Declare {found.axis} spatial: "S" in T.axis.remap, or T.axis.spatial.',
        )
    effect = (
        f"So T.init runs again for every {found.axis}, and wipes out the result so far."
        if found.has_init
        else "A schedule would take those updates for independent, and could run them at once."
    )
    move = "" if found.has_init else " Set its starting value in T.init."
    return Finding(
        "axis-kind",
        f"{declares} spatial, but every {found.axis} updates the same {found.target}.",
        effect,
        f'Declare {found.axis} a reduction: "R" in T.axis.remap, or T.axis.reduce.{move}',
    )


def _misspelt_keys(module: Module) -> Iterator[Finding]:
    """Yield a finding for each attribute or annotation that is close to a known key."""
    spellings = {known.replace(".", "_"): known for known in _KEYS}
    spellings |= {known.removeprefix("tirx."): known for known in _KEYS}
    spellings |= {known.removeprefix("pragma_"): known for known in _KEYS if "unroll_" in known}
    for attribute in blocks.attributes(module):
        if attribute.key in _KEYS:
            continue
        plain = attribute.key.lower().replace(".", "_").replace("-", "_")
        for match in get_close_matches(plain, spellings, n=1, cutoff=0.85):
            yield Finding(
                "outdated-spelling",
                f'TVM ignores the key "{attribute.key}" on {attribute.owner}.',
                advice=f'Write "{spellings[match]}".',
            )


def _redundant_work(rerun: blocks.Rerun) -> Finding:
    effect = (
        "Only the last run's result is kept." if rerun.overwrites else "Its inputs never change."
    )
    return Finding(
        "redundant-work",
        f'Block "{rerun.block}" computes each element {rerun.times} times '
        f"inside loop {rerun.loop}. {effect}",
        advice=f"Attach it to a loop outside {rerun.loop}.",
    )


def misdeclared(role: str, param: Param, dtype: str | None, shape: Shape, advice: str) -> Finding:
    """Make the finding for an "Input" or an "Output" that should have this dtype and shape."""
    has = describe(param.dtype, param.shape)
    wanted = describe(dtype or param.dtype, shape)
    cause = f"{role} {param.name} is declared {has}, but should be {wanted}."
    return Finding("signature", cause, advice=advice)


def wrong_parameters(
    params: Sequence[Param], inputs: Sequence[Array], outputs: Sequence[Any], updated: int
) -> Finding | None:
    """Return a finding if the parameters do not fit the reference's inputs and outputs.

    Each of `outputs` is a shape, with a dtype or None. The first `updated` of them are for the last
    inputs, which the program updates in place.
    """
    first_result = len(inputs) - updated
    if len(params) != first_result + len(outputs):
        return Finding(
            "signature",
            f"The program has {plural(len(params), 'parameter')} "
            f"({', '.join(param.name for param in params)}), but the reference takes "
            f"{plural(len(inputs), 'input')} and gives {plural(len(outputs), 'output')}.",
            advice="List the inputs first and the outputs last. Make any other buffer with "
            "T.sblock_alloc_buffer; in Tensor Expression, leave it out of the list.",
        )
    given = params[:first_result]
    results = params[first_result:]
    if any(param.written for param in given) and not any(param.written for param in results):
        written = ", ".join(param.name for param in given if param.written)
        declared = ", ".join(param.name for param in results)
        cause = f"The program writes {written}, but its output is {declared}."
        advice = "List the inputs first and the outputs last, and store the result in the output."
        return Finding("signature", cause, advice=advice)
    for param, array in zip(params, inputs, strict=False):
        if (param.shape, param.dtype) != (array.shape, array.dtype.name):
            return misdeclared("Input", param, array.dtype.name, array.shape, _CHECK_ONE)
    for param, (shape, dtype) in zip(results, outputs, strict=True):
        is_one_number = shape == () and set(param.shape) == {1}
        if (param.shape != shape and not is_one_number) or dtype not in (None, param.dtype):
            return misdeclared("Output", param, dtype, shape, _CHECK_ONE)
    return None
