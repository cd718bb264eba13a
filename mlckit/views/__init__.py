"""Draws records as HTML and as text. Importing this folder fills the display registry."""

from mlckit.views import animation, exercises, gif, gpu, reports, stepper, timings

__all__ = ["animation", "exercises", "gif", "gpu", "reports", "stepper", "timings"]
