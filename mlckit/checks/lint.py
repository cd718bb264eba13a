"""Faults that show in the program's text, whatever its inputs."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from mlckit.checks.messages import Suspect
from mlckit.ir import blocks
from mlckit.ir.calls import outside_calls
from mlckit.ir.program import Module
from mlckit.ir.reductions import lost_terms, truncated_variables, variables_by_equals
from mlckit.records.findings import Finding

# TVM accepts any key in silence, and acts only on those that it knows.
_KEYS = (
    *("global_symbol", "s_tir", "target", "op_pattern", "layout_free_buffers", "calling_conv"),
    *("tirx.noalias", "tirx.is_scheduled", "tirx.is_entry_func", "tirx.is_global_func"),
    *("tirx.is_host_func", "tirx.script_parsing_detect_access"),
    *("tirx.manifest_shared_memory_local_stage", "pragma_auto_unroll_max_step"),
    *("pragma_unroll_explicit", "pragma_import_llvm", "pragma_import_c", "pragma_unroll"),
    *("pragma_loop_partition_hint", "software_pipeline_stage", "software_pipeline_order"),
    *("software_pipeline_async_stages", "buffer_dim_align", "double_buffer_scope", "auto_copy"),
    "schedule_rule",
)


def stores_nothing(module: Module) -> Finding | None:
    """A line with `==` for `=`. A run would blame it for reading what it was meant to write."""
    for target, value in blocks.comparisons_for_stores(module):
        cause = f"{target} is compared with ==, which stores nothing."
        return Finding("unwritten-output", cause, advice=f"Write:  {target} = {value}")
    return None


def lint(module: Module) -> Iterator[Finding]:
    variables = [str(buffer.name) for buffer in variables_by_equals(module)]
    yield from (_axis_kind(fault, variables) for fault in blocks.misdeclared_axes(module))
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
    """Describe declarations that do no harm yet, but would mislead a schedule."""
    for read in blocks.hidden_reads(module):
        if read.own_result:
            yield (
                f'Block "{read.block}" needs {read.element} from another of its iterations, '
                "yet declares them independent. Reordering its loops can break it."
            )
        else:
            yield f'Block "{read.block}" reads {read.element}, which its T.reads leaves out.'


def suspects(module: Module) -> Iterator[Suspect]:
    """Describe the statements that lose the terms of a reduction."""
    for name in truncated_variables(module):
        effect = f"{name} starts as an integer, so every value that it is given loses its fraction."
        yield Suspect(effect, f"Start it as a float, as in {name} = T.float32(0).")
    for lost in lost_terms(module):
        target, loop = lost.target, f"loop {lost.loop}"
        if lost.how == "overwritten":
            effect = f"Each turn of {loop} overwrites {target}, so only the last term is kept"
            advice = f"To add the terms up, write:  {target} = {target} + {lost.value}"
            advice += "" if lost.has_start else f"\nGive {target} a starting value first."
        elif lost.how == "reset":
            effect = f"Each turn of {loop} resets {target}, and wipes out the terms so far"
            where = 'under "with T.init():"' if lost.in_block else f"before {loop}"
            advice = f"Put that line {where}, so that it runs once."
        else:
            effect = f"The update is under T.init, which runs in only the first turn of {loop}"
            advice = 'Indent that line one level less, so that it comes after "with T.init():".'
        yield Suspect(f"{effect}:  {target} = {lost.value}", advice, loses_terms=True)


def calls_out(module: Module, allowed: Sequence[str]) -> Finding | None:
    if not (names := sorted(outside_calls(module) - set(allowed))):
        return None
    return Finding(
        "requirement",
        f"The program calls out to {', '.join(names)}, which this exercise does not allow.",
        advice="Compute the result in the program's own loops.",
    )


def _axis_kind(fault: blocks.MisdeclaredAxis, variables: Sequence[str]) -> Finding:
    if (name := fault.target.removesuffix("[0]")) in variables:
        return Finding(
            "axis-kind",
            f'Block "{fault.block}" keeps its result in {name}, which every {fault.axis} shares.',
            advice=f"Keep it in the element that {fault.axis} picks, and start that in T.init.",
        )
    axis = f'Block "{fault.block}" declares {fault.axis}'
    if fault.declared == "reduce":
        return Finding(
            "axis-kind",
            f"{axis} as a reduction, but {fault.axis} chooses which element is written.",
            f"In:  {fault.statement}",
            f'Declare {fault.axis} spatial: "S" in T.axis.remap, or T.axis.spatial.',
        )
    effect = (
        f"So T.init runs again for every {fault.axis}, and wipes out the result so far."
        if fault.has_init
        else "A schedule would take those updates for independent, and could run them at once."
    )
    move = "" if fault.has_init else " Set its starting value in T.init."
    return Finding(
        "axis-kind",
        f"{axis} spatial, but every {fault.axis} updates the same {fault.target}.",
        effect,
        f'Declare {fault.axis} a reduction: "R" in T.axis.remap, or T.axis.reduce.{move}',
    )


def _misspelt_keys(module: Module) -> Iterator[Finding]:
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
