"""`mk.tune`: MetaSchedule's spaces, search and cost model, with the kit's worker measuring."""

import contextlib
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from mlckit.ir.program import Program, pick_function
from mlckit.library.tuning.history import History, Space, Tuned, TuningError
from mlckit.library.tuning.progress import Progress
from mlckit.library.tuning.track import Track
from mlckit.runtime import worker
from mlckit.runtime.targets import Target, resolve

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
    where = _timed_target(target)
    module, name = pick_function(program, func)
    track = Track(module, name, where, inputs, timeout)
    search = Search(module[name], name, space, where, strategy, int(trials), int(seed))
    history = History(name, where.ran_on, int(trials))

    with worker.one_process(), Progress(progress) as shown:
        try:
            shown.update(history)
            history = history.with_baseline(track.start())
            for candidate in search.candidates():
                trial = track.run(len(history) + 1, candidate, history.fastest_seconds)
                history = history.with_trial(trial)
                search.record(trial.seconds)
                shown.update(history)
            history = history.ended("exhausted" if len(history) < trials else "finished")
            with contextlib.suppress(KeyboardInterrupt):
                history = track.final(history)
        except KeyboardInterrupt:
            if history.best is None:
                raise
            history = history.ended("interrupted")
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


def _timed_target(target: Any) -> Target:
    where = resolve(target)
    if where.ran_on == "sim":
        cause = "" if target == "sim" else " There is no usable GPU here; see `mlckit doctor`."
        raise ValueError(
            f"Tuning compares times, and the simulator gives only counts.{cause}\n"
            'Tune with target="cpu", or compare GPU schedules by their counts with mk.bench.'
        )
    return where
