"""The marks in the class page's table, in as much detail as fits across a laptop's screen."""

from collections.abc import Callable, Sequence

from mlckit.classroom.results.result import Result, shown_score
from mlckit.classroom.runner.record import TOTAL
from mlckit.grading.grade import UNSCORED, Grade, tidy
from mlckit.views.exercises import GLYPHS

_ROOM = 980  # pixels, after the name and the total
_LETTER, _POINT, _NARROWEST, _PADDING = 8.4, 4.2, 14, 20  # pixels, in a wide font
_LOOK_CLOSER = "Point at a mark for the exact score."


def exactly(grade: Grade) -> str:
    return grade.status if grade.status in UNSCORED else f"{grade.score} of {grade.max_score}"


def _in_full(grade: Grade) -> str:
    return str(shown_score(grade))


def _short(grade: Grade) -> str:
    return GLYPHS[grade.status] if grade.status in UNSCORED else str(grade.score)


def _rounded(grade: Grade) -> str:
    return GLYPHS[grade.status] if grade.status in UNSCORED else str(tidy(round(grade.score, 1)))


def _glyph(grade: Grade) -> str:
    return GLYPHS[grade.status]


class Roll:
    """Chooses how to write the marks. In a dense table, the exercises' names stand upright."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._rows = [(result, result.marks) for result in results]
        self._style: Callable[[Grade], str] = _in_full
        names = (_width(grade.id) for grade in results[0].grades)
        self.is_dense = sum(width + _PADDING for width in map(max, names, self._widths())) > _ROOM
        for style in (_short, _rounded, _glyph) if self.is_dense else ():
            self._style = style
            if sum(max(_NARROWEST, width + 4) for width in self._widths()) <= _ROOM:
                break

    def cell(self, result: Result, grade: Grade) -> str:
        is_starred = grade.id in result.overrides and self._style is not _glyph
        return self._style(grade) + ("*" if is_starred else "")

    @property
    def notes(self) -> list[str]:
        """What the table's signs mean."""
        used = {self._style(grade) for _, marks in self._rows for grade in marks}
        signs = [f"{glyph} {status}" for status, glyph in GLYPHS.items() if glyph in used]
        if self._style is not _glyph and any(r.overrides.keys() - {TOTAL} for r, _ in self._rows):
            signs.append("* set in overrides.csv")
        advice = [_LOOK_CLOSER] if self._style in (_rounded, _glyph) else []
        return [", ".join(signs), *advice] if signs else advice

    def _widths(self) -> list[float]:
        """Of each exercise's widest mark."""
        rows = ([_width(self.cell(result, g)) for g in marks] for result, marks in self._rows)
        return list(map(max, zip(*rows, strict=True)))


def _width(text: str) -> float:
    return sum(_POINT if letter == "." else _LETTER for letter in text)
