"""A table of figures, as HTML and as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlckit.views.page import render


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def html(self) -> str:
        return render("table.html", table=self)

    def text(self) -> str:
        rows = [self.headings, *self.rows]
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = (
            "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip()
            for row in rows
        )
        return "\n".join(filter(None, [self.title, *lines, self.note]))
