"""Draws records as HTML and as text. Importing this folder fills the display registry."""

from mlckit.views import exercises, gpu, reports, stepper, timings

__all__ = ["exercises", "gpu", "reports", "stepper", "timings"]
