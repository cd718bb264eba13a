"""Matches submissions to the people in a gradebook. An ambiguous match is no match."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mlckit.classroom.intake.cells import is_code
from mlckit.classroom.results.result import Result
from mlckit.classroom.results.sheets import Format

_MIN_WORD_LENGTH = 3  # a shorter word is too common to show that two names are one person's


@dataclass(frozen=True, eq=False)
class Person:
    """One student's row in a gradebook."""

    row: int
    id: str
    names: tuple[str, ...]  # with logins, and the start of an e-mail address
    group: str = ""

    @property
    def name(self) -> str:
        return self.names[0] if self.names else self.id

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})"

    @cached_property
    def spellings(self) -> set[str]:
        """The id, and every normalised spelling of the person's names."""
        return {self.id}.union(*map(_spellings, self.names))

    def matches_name(self, name: str) -> bool:
        """Return whether a name in a download could be this person's, rather than a group's."""
        if not self.names or self.spellings & _spellings(name):
            return True
        squashed = _letters(name)
        words = (
            word for own in self.names for word in _words(own) if len(word) >= _MIN_WORD_LENGTH
        )
        return any(word in squashed for word in words)


@dataclass(frozen=True)
class Match:
    """The people whom a submission belongs to, or the reason why none were found."""

    people: Sequence[Person] = ()
    is_group: bool = False
    why_not: str = "no single row matches"


class People:
    """The students in a gradebook, indexed by id and by group."""

    def __init__(self, people: Sequence[Person], format: Format, anonymous: str = "") -> None:
        self.all = people
        self.format = format
        self._anonymous = _letters(anonymous)  # what a download calls everyone in blind marking
        self.by_id = {person.id: person for person in people}
        self._groups: dict[str, list[Person]] = {}
        for person in people:
            if person.group:
                self._groups.setdefault(_letters(person.group), []).append(person)

    def find_by_name(self, name: str) -> list[Person]:
        """Return everyone with this name, login or id. Exact matches take priority."""
        exact = [p for p in self.all if name.casefold() in map(str.casefold, (p.id, *p.names))]
        spellings = _spellings(name)
        return exact or [person for person in self.all if spellings & person.spellings]

    def match(self, results: Sequence[Result]) -> list[Match]:
        """Return the match for each result, by id if it is from this gradebook's system."""
        prefix = self._repository_prefix(results)
        return [
            self._by_id(result)
            if result.system == self.format.system
            else self._by_name(result, prefix)
            for result in results
        ]

    def fits(self, name: str, id: str) -> bool:
        """Return whether a download's name and id belong to one person, or to their group."""
        person = self.by_id.get(id)
        return bool(person and (person.matches_name(name) or person in self.members(name)))

    def members(self, name: str) -> list[Person]:
        """Return the members of the group with this name, or [] if it is unknown or ambiguous."""
        members = self._groups.get(_letters(name), [])
        exact = [
            person for person in members if name in (person.group, _as_file_name(person.group))
        ]
        for found in (members, exact):
            if len({person.group for person in found}) == 1:
                return found
        return []

    def _by_id(self, result: Result) -> Match:
        name = result.name
        person = self.by_id.get(result.id)
        members = self.members(name)
        if members and (person in members or self.format.groups_have_numbers):
            return Match(members, is_group=True)
        if not person:
            return Match()
        if person.matches_name(name) or _letters(name) == self._anonymous:
            return Match([person])
        alike = sorted({p.group for p in self._groups.get(_letters(name), [])})
        if len(alike) > 1:
            return Match(why_not=f"the groups {' and '.join(alike)} are spelt alike. Rename one")
        why = f"the row with that number is {person.name}. If this is a group, its members need"
        return Match(why_not=f"{why} {self.format.group_source}")

    def _by_name(self, result: Result, prefix: str) -> Match:
        people = self.find_by_name(result.student)
        if not people and prefix and result.student.startswith(prefix):
            people = self._with_login(result.student.removeprefix(prefix))
        if not people and (members := self.members(result.student.removeprefix(prefix))):
            return Match(members, is_group=True)
        return Match(people) if len(people) == 1 else Match()

    def _with_login(self, login: str) -> list[Person]:
        return [p for p in self.all if login.casefold() in map(str.casefold, p.names)]

    def _repository_prefix(self, results: Sequence[Result]) -> str:
        """Return the `assignment-` prefix that GitHub Classroom puts before each login, or "".

        Both the assignment and a login may contain hyphens, so the prefix is the one that leaves
        the most known logins.
        """
        folders = [r.student for r in results if not r.system and not is_code(r.file)]
        starts = Counter(n[: m.end()] for n in folders for m in re.finditer("-", n))

        def match_count(prefix: str) -> tuple[int, int]:
            rests = [name.removeprefix(prefix) for name in folders if name.startswith(prefix)]
            found = (self._with_login(rest) or self.members(rest) for rest in rests)
            return sum(map(bool, found)), -len(prefix)

        # The longest common prefix may include part of a login, so try each shorter one too.
        most = max(starts.values(), default=0)
        shared = [prefix for prefix, n in starts.items() if n == most and 2 * n > len(folders)]
        return max(shared, key=match_count, default="")


def _words(name: str) -> list[str]:
    """Split a name into lower-case words without accents."""
    letters = unicodedata.normalize("NFKD", name.casefold())
    return re.findall(r"[^\W_]+", "".join(c for c in letters if not unicodedata.combining(c)))


def _letters(name: str) -> str:
    """Return a name's letters and digits only, since a download may drop its punctuation."""
    return "".join(_words(name))


def _as_file_name(name: str) -> str:
    """Return a name as Moodle's `clean_filename` writes it in a download."""
    return re.sub(r"""[&<>"`|':\\/]""", "", name.replace("_", " "))


def _spellings(name: str) -> set[str]:
    """Return each rotation of a name's words: `Núñez, Ana` gives `nunezana` and `ananunez`."""
    words = _words(name)
    return {"".join(words[n:] + words[:n]) for n in range(len(words))}
