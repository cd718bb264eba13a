"""Draws records as HTML and as text. Importing this folder fills the display registry."""

from mlckit.views import (
    animation,
    errors,
    exercises,
    gallery,
    gif,
    gpu,
    graphs,
    reports,
    roofline,
    stepper,
    strategy,
    timings,
    tuning,
)

__all__ = [
    "animation",
    "errors",
    "exercises",
    "gallery",
    "gif",
    "gpu",
    "graphs",
    "reports",
    "roofline",
    "stepper",
    "strategy",
    "timings",
    "tuning",
]
