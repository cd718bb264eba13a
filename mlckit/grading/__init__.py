"""Exercises, their rubrics and a student's progress. An `exercise.py` imports from here."""

from mlckit.grading.spec import Network, Requirement, Spec, Work

__all__ = ["Network", "Requirement", "Spec", "Work"]
