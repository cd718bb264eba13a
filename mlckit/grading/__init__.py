"""Exercises, their rubrics and a student's progress. An `exercise.py` imports from here."""

from mlckit.grading.spec import Requirement, Spec, Work

__all__ = ["Requirement", "Spec", "Work"]
