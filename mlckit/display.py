"""A registry that lets records be displayed without importing the views that draw them."""

from functools import singledispatch
from typing import Any


@singledispatch
def html(record: object) -> str | None:
    """A self-contained HTML fragment, or None where no view is registered."""
    return None


@singledispatch
def text(record: object) -> str:
    """The same content as plain text."""
    return f"<{type(record).__name__}>"


@singledispatch
def chart(record: object) -> Any:
    """A matplotlib figure."""
    raise TypeError(f"{type(record).__name__} has no chart.")


class Displayed:
    """Gives a record its notebook picture and its plain `repr`."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        return html(self)

    def __repr__(self) -> str:
        return text(self)
