"""Compiles programs and runs them: targets, timing, and the worker process."""
