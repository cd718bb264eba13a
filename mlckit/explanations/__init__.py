"""Explains TVM's errors and failed checks in terms of the student's own program.

Every explanation of a TVM error comes from the one mechanism in this module:

* A *subject* is what is known about the failure in one `Phase`, such as the student's source line
  or the schedule primitive that was refused.
* A `Rule` names the phases that it applies to, a regular expression for the error's message, and
  a function that inspects the subject and returns a `Mistake`, or None if it finds none.
* `first_explanation` tries the rules in order. `errors.RULES` lists them all by precedence.

`import mlckit` imports this module, so it must not import TVM.
"""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Flag, auto
from typing import Any, NamedTuple


class Phase(Flag):
    """Where an error arose. The phase decides which kind of subject a rule is given."""

    SCRIPT = auto()  # in TVMScript's parser; the subject is a `site.Site`
    COMPUTE = auto()  # inside te.compute; also a `Site`
    PYTHON = auto()  # in other code of the student's; also a `Site`
    CALL = auto()  # in any call to TVM; a `messages.FailedCall`
    SCHEDULE = auto()  # in a schedule primitive; a `primitives.Attempt`
    COMPILE = auto()  # in the compiler; a `compiling.FailedBuild`
    ELEMENT = SCRIPT | COMPUTE  # code that describes one element of an array
    SOURCE = ELEMENT | PYTHON


class Mistake(NamedTuple):
    """What a rule found: the cause of the error, and how to fix it."""

    cause: str
    advice: str = ""
    node: ast.AST | None = None  # the syntax to quote, if it is not the node that TVM blames
    # New text for that node, or for each of several in it. It is shown on a `Write:` line.
    edits: str | Mapping[ast.AST, str] = ""


class Rule(NamedTuple):
    """Recognises one kind of error. `find` is given the subject, then the pattern's groups."""

    phase: Phase
    pattern: str
    find: Callable[..., Mistake | None]


def rule(phase: Phase, pattern: str = "") -> Callable[[Callable[..., Mistake | None]], Rule]:
    """Return a decorator that turns a function into a Rule."""
    return lambda find: Rule(phase, pattern, find)


def text_rule(phase: Phase, pattern: str, *templates: str) -> Rule:
    """Return a Rule whose cause and advice are format strings.

    In them, {0} is the pattern's first group and {at} is the subject.
    """

    def find(subject: Any, *groups: str) -> Mistake:
        cause, advice = (template.format(*groups, at=subject) for template in templates)
        return Mistake(cause, advice)

    return Rule(phase, pattern, find)


def rules_in(names: Mapping[str, object]) -> list[Rule]:
    """Return the rules among a module's names, in the order in which they are defined."""
    return [value for value in names.values() if isinstance(value, Rule)]


def first_explanation(rules: Iterable[Rule], subject: Any) -> Any:
    """Return the Explanation from the first rule that finds a mistake, or None.

    A subject has a `phase`, a `message`, and a method `explain` that lays out a Mistake.
    """
    for phase, pattern, find in rules:
        with suppress(Exception):  # a failure to explain must never hide the error itself
            match = re.search(pattern, subject.message) if subject.phase in phase else None
            if match and (mistake := find(subject, *match.groups())):
                return subject.explain(mistake)
    return None
