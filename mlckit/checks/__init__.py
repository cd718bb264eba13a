"""Decides whether a program is right, and says why when it is not."""
