"""Lazy answers, which must lose marks, and unusual ones, which must not, for the CPU exercises."""

from functools import partial

import pytest
from helpers import require

import mlckit as mk


class Answers(list):
    """A test file's answers, as parameters for `check_marks`."""

    def __call__(self, exercise, loses=(), says="", **options):
        """Register an answer, a word from the title of each part that it loses, and the advice."""

        def register(function):
            name = "-".join([exercise, function.__name__, *map(str, options.values())])
            self.append(
                pytest.param((exercise, partial(function, **options), loses, says), id=name)
            )
            return function

        return register


def check_marks(exercise, answer, loses, says):
    exercise = mk.exercise(exercise)
    require(*exercise.source.spec.needs)
    grade = exercise.check(answer, timeout=200)
    titles = (part.title for part in grade.parts if part.met is False)
    lost = list(dict.fromkeys(title.partition(" at ")[0] for title in titles))
    assert len(lost) == len(loses), grade
    assert all(word in title for word, title in zip(loses, lost, strict=True)), grade
    assert says in repr(grade)
    assert "lacks the blocks" not in repr(grade)  # which says that the test itself gave up
    assert (grade.score == grade.max_score) == (not loses)
