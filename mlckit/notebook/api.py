"""The public calls."""

from collections.abc import Iterable
from typing import Any

import mlckit.views  # noqa: F401 (importing it registers the pictures)
from mlckit.checks.accesses import accesses
from mlckit.checks.bench import bench
from mlckit.checks.build import build
from mlckit.checks.check import check
from mlckit.checks.details import with_details
from mlckit.checks.errors.explain import explain
from mlckit.checks.roofline import roofline
from mlckit.checks.threads import threads
from mlckit.grading.exercise import exercise
from mlckit.grading.progress import progress
from mlckit.ir.graph import Model, read_model
from mlckit.ir.models import graph_names
from mlckit.ir.passes import passes
from mlckit.ir.program import Program, as_module, function_names, pick_function
from mlckit.ir.recording import Schedule
from mlckit.ir.records import Listing
from mlckit.ir.steps import Steps, current_listing, listing, read_steps
from mlckit.notebook.explore import explore
from mlckit.notebook.hints import explain_errors
from mlckit.notebook.playground import playground
from mlckit.report import KernelError
from mlckit.runtime.processor import processor

__all__ = [
    "KernelError",
    "accesses",
    "bench",
    "build",
    "check",
    "exercise",
    "explain",
    "explain_errors",
    "explore",
    "passes",
    "playground",
    "processor",
    "progress",
    "roofline",
    "schedule",
    "show",
    "steps",
    "threads",
]


def show(program: Program, *, func: str | None = None) -> Listing | Model:
    """A program's loop nest, or a model's graph. `func` picks one function of a module."""
    module = as_module(program)
    working = getattr(program, "func_working_on", None) is not None and func is None
    if graph_names(module) and func not in function_names(module) and not working:
        if func not in (None, *graph_names(module)):
            choices = ", ".join(map(repr, graph_names(module) + function_names(module)))
            raise ValueError(f"This module has no function {func!r}. It has: {choices}.")
        return read_model(module, func or "main")
    return (
        current_listing(program, func) if isinstance(program, Schedule) else listing(program, func)
    )


def schedule(program: Program, *, func: str | None = None, **options: Any) -> Schedule:
    """A real `tvm.s_tir.Schedule` that remembers its start. `options` go to TVM."""
    sch = Schedule(as_module(program), **options)
    if func is not None or getattr(program, "func_working_on", None) is not None:
        sch.work_on(pick_function(program, func)[1])
    return sch


def steps(sch: Any, start: Program | None = None, *, show: str | Iterable[str] = ()) -> Steps:
    """Each primitive applied to `sch`. `start` is for a Schedule made without the kit.

    `show` adds any of "order", "python", "code" and "chart" to the stepper, or "all".
    """
    found = read_steps(sch, start)
    return with_details(found, show) if show else found
