"""Draws records as HTML and as text. Importing this folder fills the display registry."""

from mlckit.views import exercises, reports, stepper, timings

__all__ = ["exercises", "reports", "stepper", "timings"]
