"""`mk.check`: a program against a NumPy reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mlckit.checks import limits
from mlckit.checks.edited import NEEDS_A_DEVICE
from mlckit.checks.judge import Judge, SavedStep, changed_result
from mlckit.checks.kernel import Kernel, as_argument
from mlckit.checks.trial import Reference, Trial, count_inputs, random_arrays, random_inputs
from mlckit.ir import models
from mlckit.ir import program as programs
from mlckit.ir.calls import outside_calls
from mlckit.ir.cost import read_cost
from mlckit.ir.program import Array, Module, Param, Program
from mlckit.ir.recording import Schedule
from mlckit.ir.steps import Step, read_steps
from mlckit.report import Finding, Report
from mlckit.runtime import vm, worker
from mlckit.runtime.targets import Target, resolve


def check(
    program: Program,
    reference: Reference,
    target: Any = "cpu",
    *,
    func: str | None = None,
    inputs: Sequence[Any] | None = None,
    seed: int = 0,
    sanitize: bool = True,
    timeout: float = limits.TIMEOUT_SECONDS,
) -> Report:
    """Run a program in a worker process, and say whether and why it differs from `reference`.

    The reference is a NumPy function from the program's leading parameters to the remaining ones.
    `inputs` replaces the random inputs. `timeout` is in seconds, for each stage of the check.
    """
    if not callable(reference):
        raise TypeError(f"The reference must be a NumPy function, not {type(reference).__name__}.")
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    where, edit = resolve(target), None
    if isinstance(program, Kernel):  # it is checked where it was built to run
        program, where, edit = program.module, program.target, getattr(program, "edit", None)
        if edit and where.ran_on == "sim":
            return Report((NEEDS_A_DEVICE,), "sim")
        sanitize = sanitize and not edit
    if (model := models.pick_model(program, func)) is not None:
        return _check_model(model, reference, where, inputs, seed, sanitize, timeout)
    whole, name = programs.pick_function(program, func)
    module = programs.isolate(whole, name)
    params = programs.parameters(module)
    if refusal := limits.too_large_to_check(read_cost(module), sanitize):
        return Report((refusal,), where.ran_on)

    if inputs is not None:
        trial = Trial.given(reference, _given_inputs(params, inputs))
    else:
        count = count_inputs(reference)
        count = programs.count_inputs(params) if count is None else count
        if count >= len(params):
            return Report((_no_outputs(params, count),), where.ran_on)
        try:
            trial = Trial.drawn(reference, random_inputs(module, count, seed))
        except (ValueError, IndexError) as error:
            return Report((_reference_refuses(params[:count], error),), where.ran_on)

    judge = Judge(trial, where, sanitize, timeout, edit=edit)
    report = judge.report(programs.save(module))
    if isinstance(program, Schedule) and changed_result(report):
        steps = [step for step in read_steps(program) if step.func == name]
        start = programs.save(programs.isolate(program.start, name))
        report, guilty = judge.blame(report, start, saved_steps(steps))
        report = replace(report, guilty_step=None if guilty is None else steps[guilty])
    return report


def _check_model(
    model: Module,
    reference: Reference,
    where: Target,
    inputs: Sequence[Any] | None,
    seed: int,
    sanitize: bool,
    timeout: float,
) -> Report:
    params = models.parameters(model)
    count = programs.count_inputs(params)
    if inputs is not None:
        trial = Trial.given(reference, _given_inputs(params[: count + 1], inputs))
    else:
        shapes = models.sample_sizes(model)
        if (elements := sum(map(math.prod, shapes))) > limits.MAX_ELEMENTS:
            message = (
                f"The inputs hold {elements:,} elements; a check allows {limits.MAX_ELEMENTS:,}."
            )
            return Report((Finding("too-large", message),), where.ran_on)
        try:
            trial = Trial.drawn(reference, random_arrays(shapes, params, seed))
        except (TypeError, ValueError, IndexError) as error:
            return Report((_reference_refuses(params[:count], error),), where.ran_on)
    judge = Judge(trial, where, sanitize, timeout, is_model=True)
    ours = sorted(n for n in outside_calls(model, graphs_only=True) if not vm.numpy_function(n))
    if not ours:
        return judge.report(programs.save(model))
    with worker.in_this_process():
        report = judge.report(programs.save(model))
    note = f"This ran in your own process, since that is where {', '.join(ours)} is registered."
    return replace(report, notes=(*report.notes, *[note] * report.ok))


def saved_steps(steps: Sequence[Step]) -> list[SavedStep]:
    return [
        SavedStep(step.number, step.call, programs.save(programs.isolate(step.after, step.func)))
        for step in steps
    ]


def arguments_for(module: Module, inputs: Sequence[Any] | None) -> list[Array]:
    """The given inputs, or random ones."""
    params = programs.parameters(module)
    if inputs is None:
        return random_inputs(module, programs.count_inputs(params), seed=0)
    return [as_argument(param, value) for param, value in zip(params, inputs, strict=False)]


def _given_inputs(params: Sequence[Param], inputs: Sequence[Any]) -> list[Array]:
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs= takes a list of arrays, not {type(inputs).__name__}.")
    if len(inputs) >= len(params):
        names = ", ".join(param.name for param in params)
        raise ValueError(f"inputs= has {len(inputs)} arrays, which leaves no output among {names}.")
    return [as_argument(param, value) for param, value in zip(params, inputs, strict=False)]


def _no_outputs(params: Sequence[Param], count: int) -> Finding:
    return Finding(
        "signature",
        f"The reference takes {count} arrays, "
        "which leaves no output among the program's parameters "
        f"({', '.join(param.name for param in params)}).\n"
        "The reference should take only the inputs, and return the outputs.",
    )


def _reference_refuses(params: Sequence[Param], error: Exception) -> Finding:
    return Finding(
        "signature",
        f"The reference fails on the program's inputs ({'; '.join(map(str, params))}).\n"
        f"{type(error).__name__}: {error}\nCheck their shapes and their order.",
    )
