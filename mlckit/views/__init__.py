"""Draws records as HTML and as text. Importing this folder fills the display registry."""

from mlckit.views import (
    animation,
    errors,
    exercises,
    gif,
    gpu,
    graphs,
    reports,
    stepper,
    strategy,
    timings,
)

__all__ = [
    "animation",
    "errors",
    "exercises",
    "gif",
    "gpu",
    "graphs",
    "reports",
    "stepper",
    "strategy",
    "timings",
]
