"""`mk.tune`: MetaSchedule's spaces, search and cost model, with the kit's worker measuring."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from mlckit.backends import resolve
from mlckit.backends.base import Backend
from mlckit.backends.progress import Progress
from mlckit.ir.program import Program, pick_function
from mlckit.library.tuning.history import History, Space, Tuned, TuningError
from mlckit.library.tuning.trials import TrialRunner

__all__ = ["History", "Tuned", "TuningError", "tune"]

STRATEGIES = ("evolutionary", "random")


def tune(
    program: Program,
    space: Space | None = None,
    trials: int = 32,
    target: Any = "cpu",
    *,
    func: str | None = None,
    seed: int = 0,
    strategy: str = "evolutionary",
    inputs: Sequence[Any] | None = None,
    timeout: float = 10,
    progress: bool = True,
) -> Tuned:
    """Time up to `trials` schedules, and return the fastest that keeps the program's values.

    `space(sch)` transforms a Schedule in place, and leaves its choices to `sch.sample_*`. Without
    one, MetaSchedule's rules make the space. `timeout` is in seconds, for each stage of a trial.
    Interrupting the search returns the best so far. The result's `.history` lists the trials.
    """
    from mlckit.library.tuning.search import Search, replayed  # the views import this package

    _check_arguments(space, trials, seed, strategy, timeout)
    backend = _timed_target(target)
    module, name = pick_function(program, func)
    runner = TrialRunner(module, name, backend, inputs, timeout)
    search = Search(module[name], name, space, backend, strategy, int(trials), int(seed))
    history = History(name, backend.name, int(trials))

    with runner.worker, Progress(progress) as shown:
        try:
            shown.update(history)
            history = replace(history, baseline=runner.start())
            for candidate in search.candidates():
                trial = runner.run(len(history) + 1, candidate, history.fastest_seconds)
                history = replace(history, trials=(*history, trial))
                search.record(trial.seconds)
                shown.update(history)
            history = replace(history, state="exhausted" if len(history) < trials else "finished")
            with contextlib.suppress(KeyboardInterrupt):
                history = runner.final(history)
        except KeyboardInterrupt:
            if history.best is None:
                raise
            history = replace(history, state="interrupted")
        shown.finish(history)

    if history.best is None:
        raise TuningError(history)
    return replayed(program, name, history.best.trace, history)


def _check_arguments(
    space: object, trials: object, seed: object, strategy: object, timeout: object
) -> None:
    if space is not None and not callable(space):
        raise TypeError(
            f"space must be a function that takes a Schedule, not {type(space).__name__}. "
            "Pass the function without calling it, and the number of trials as trials=."
        )
    for name, value, least in (("trials", trials, 1), ("seed", seed, 0)):
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be a whole number, not {value!r}.")
        if int(value) < least:
            raise ValueError(f"{name} must be at least {least}, not {value}.")
    if strategy not in STRATEGIES:
        raise ValueError(f'strategy must be "evolutionary" or "random", not {strategy!r}.')
    if not isinstance(timeout, Real) or not 0 < float(timeout) < float("inf"):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")


def _timed_target(target: Any) -> Backend:
    backend = resolve(target)
    if backend.simulated:
        cause = " There is no usable GPU here; see `mlckit doctor`." if backend.note else ""
        raise ValueError(
            f"Tuning compares times, and the simulator gives only counts.{cause}\n"
            'Tune with target="cpu", or compare GPU schedules by their counts with mk.bench.'
        )
    return backend
