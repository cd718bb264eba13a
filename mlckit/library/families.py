"""The two families of target. A schedule is written for a family, not for one device."""

from typing import Any, Literal

from mlckit.runtime.targets import resolve

Family = Literal["cpu", "gpu"]


def family_of(target: Any) -> Family:
    """This looks for no device: a schedule for "cuda" can be made and read on any machine."""
    if isinstance(target, str):
        on_gpu = target in ("gpu", "cuda")
    else:
        on_gpu = getattr(getattr(target, "kind", None), "name", None) == "cuda"
    return "gpu" if on_gpu or resolve(target).ran_on != "cpu" else "cpu"
