"""Fills in a model's chat template. That is a stranger's program, so it runs in two sandboxes.

Jinja's keeps it from Python's objects, and the worker's limits its time and its memory.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlckit.worker.client import Stopped, TimedOut, Worker
from mlckit.worker.sandbox.rules import Rules

SECONDS = 5.0
_MEMORY_MB = 256


@dataclass(frozen=True)
class _Request:
    template: str
    text: str
    tokens: dict[str, str]  # such as eos_token


@dataclass(frozen=True)
class _Filled:
    text: str


def as_chat(template: str, text: str, tokens: dict[str, str]) -> str:
    """The text as a user's first message, up to where the model's answer begins."""
    try:
        with Worker(sandbox=Rules(_MEMORY_MB)) as worker:
            (filled,) = worker.run(_fill, _Request(template, text, tokens), SECONDS)
    except Stopped as error:
        why = f"it ran for over {SECONDS:g} s" if isinstance(error, TimedOut) else str(error)
        advice = "With chat=False, your text is used as it is."
        raise ValueError(f"The model's chat template failed ({why}). {advice}") from None
    return filled.text


def _fill(request: _Request) -> Iterator[_Filled]:
    """The settings and the helpers are those that Transformers gives a template."""

    def fail(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    loop_controls = [jinja2.ext.loopcontrols]
    env = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=loop_controls
    )
    env.filters["tojson"] = to_json
    env.globals |= {"raise_exception": fail, "strftime_now": lambda f: datetime.now().strftime(f)}
    messages = [{"role": "user", "content": request.text}]
    template = env.from_string(_without_training_marks(request.template))
    # Templates test `tools is not none`, which is true of an undefined variable.
    inputs = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    yield _Filled(template.render(request.tokens, **inputs))


def _without_training_marks(template: str) -> str:
    """Transformers' own tag `generation` only marks the text that is inside it."""
    opened = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", template)
    return re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", opened)
