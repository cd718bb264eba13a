"""The view of `mk.passes` for a model, which shows the calls that each pass removed and made.

Names cannot identify a call, since a pass may reuse them, and an operator may occur many times. A
call is recognised by its variable, which most passes keep, or else by its neighbours in the
dataflow graph.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm_ffi

from mlckit.core.display import Displayed, diff_lines, render
from mlckit.core.listing import Numbers
from mlckit.ir.findings import KernelError
from mlckit.ir.program import Module
from mlckit.models.graph import (
    Graph,
    Model,
    Value,
    function_views,
    graph_html,
    graph_text,
    peak_bytes,
    read_model,
    sizes_for,
)
from mlckit.text import plural

_REACH = 6  # how many edges away the surroundings of two calls are compared
_DECAY = 0.7  # what a similarity counts for, with each edge further away
_MAX_CANDIDATES = 16  # for one call, which bounds the work on a large graph
_ROUNDS = 3  # each starts from the pairs that the one before it found


@dataclass(frozen=True, repr=False, eq=False)
class Pass(Displayed):
    """One pass, with the model before and after it."""

    number: int  # from 1
    name: str
    before: Module
    after: Module
    models: tuple[Model, Model]  # before and after

    @property
    def sentence(self) -> str:
        """A summary of the functions that the pass added, removed and changed."""
        old = _functions(self.before)
        new = _functions(self.after)
        kept = old.keys() & new.keys()
        changed = {
            name for name in kept if not tvm_ffi.structural_equal(old[name], new[name], True)
        }
        entry = self.models[1].graph.name
        counts = [len(m.graph.calls) for m in self.models]
        groups = {"New": new.keys() - kept, "Gone": old.keys() - kept, "Changed": changed}
        parts = [f"{word}: {', '.join(sorted(names))}." for word, names in groups.items() if names]
        if counts[0] != counts[1]:
            parts.insert(0, f"The calls in {entry} went from {counts[0]} to {counts[1]}.")
        return " ".join(parts) or "Nothing changed."

    @property
    def peak_bytes(self) -> tuple[int | None, ...]:
        """The most memory that the calls' results hold at once, before and after the pass."""
        before, after = (model.graph.name for model in self.models)
        return peak_bytes(self.before[before]), peak_bytes(self.after[after])

    @property
    def captions(self) -> list[str]:
        """The number of calls and the peak memory, before and after."""
        return [
            plural(len(model.graph.calls), "call") + (f", peak {size:,} bytes" if size else "")
            for model, size in zip(self.models, self.peak_bytes, strict=True)
        ]

    def as_html(self) -> str:
        return Passes((self,), self.after).as_html()

    def as_text(self) -> str:
        before, after = (graph_text(model.graph) for model in self.models)
        return f"{self.number}. {self.name}\n   {self.sentence}\nbefore\n{before}\nafter\n{after}"


@dataclass(frozen=True, repr=False, eq=False)
class Passes(Displayed, Sequence[Pass]):
    """The result of `mk.passes`: a sequence of passes, shown as a stepper."""

    passes: tuple[Pass, ...]
    mod: Module  # after the last

    def __len__(self) -> int:
        return len(self.passes)

    def __getitem__(self, index: Any) -> Any:
        return self.passes[index]

    def as_html(self) -> str:
        library = Numbers()  # a function that several passes leave alone is stored once
        steps = []
        sizes = sizes_for(*(model.graph for step in self for model in step.models))
        for step in self:
            changed = changed_values(*(model.graph for model in step.models))
            panes = []
            for model, marked, mark in zip(step.models, changed, ("gone", "new"), strict=True):
                numbers = {
                    name: library[name, body] for name, body in function_views(model).items()
                }
                panes.append((graph_html(model.graph, marked, mark, numbers, sizes), numbers))
            diff = diff_lines(step.models[0].script, step.models[1].script)[:2000]
            steps.append((step, panes, diff))
        return render("passes.html", steps=steps, functions=library)

    def as_text(self) -> str:
        return "\n".join(
            f"{step.number}. {step.name} ({step.captions[1]})\n   {step.sentence}" for step in self
        )


def model_passes(start: Module, results: Sequence[tuple[str, Module]]) -> Passes:
    """Make the steps of a model's passes, from each one's name and the module that it returned."""
    done = list[Pass]()
    module = start
    seen = read_model(start)
    for name, after in results:
        try:
            models = seen, read_model(after)
        except KernelError as error:
            raise ValueError(
                f"The pass {name} breaks the model. {error.findings[0].message}"
            ) from None
        done.append(Pass(len(done) + 1, name, module, after, models))
        seen = models[1]
        module = after
    return Passes(tuple(done), module)


def _functions(module: Module) -> dict[str, object]:
    return {str(var.name_hint): func for var, func in module.functions_items()}


def changed_values(before: Graph, after: Graph) -> tuple[set[str], set[str]]:
    """Return the names of the values that are gone from `before`, and those new in `after`."""
    both = _Comparison(before, after)
    by_variable = {(value.node, _label(value)): value.name for value in after.values}
    found = ((value.name, by_variable.get((value.node, _label(value)))) for value in before.values)
    certain = {was: now for was, now in found if now}
    pairs = list(_candidates(before, after, certain))
    kept = certain
    for _round in range(_ROUNDS):
        scores = {pair: both.similarity(*pair) + both.agreement(*pair, kept) for pair in pairs}
        kept = dict(certain)
        taken = set()
        for was, now in sorted(pairs, key=lambda pair: -scores[pair]):
            if was not in kept and now not in taken:
                kept[was] = now
                taken.add(now)
    kept = certain | {was: now for was, now in kept.items() if both.agreement(was, now, kept) >= 0}
    return both.old.keys() - kept.keys(), both.new.keys() - kept.values()


def _candidates(
    before: Graph, after: Graph, certain: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Pair each unmatched old value with the new ones of the same label at a similar position."""
    by_label = defaultdict(list)
    taken = set(certain.values())
    for index, value in enumerate(after.values):
        if value.name not in taken:
            by_label[_label(value)].append((index / len(after.values), value.name))
    for index, value in enumerate(before.values):
        if value.name not in certain:
            here = index / len(before.values)
            near = sorted((abs(point - here), name) for point, name in by_label[_label(value)])
            yield from ((value.name, name) for _, name in near[:_MAX_CANDIDATES])


def _label(value: Value) -> Hashable:
    """Return the properties that must be equal for an old and a new value to be the same."""
    name = value.name if value.kind == "input" else value.op
    return value.kind, name, value.type, value.fingerprint


class _Comparison:
    """Scores how similar an old value's neighbourhood is to a new value's."""

    def __init__(self, before: Graph, after: Graph) -> None:
        self.graphs = before, after
        self.old, self.new = ({v.name: v for v in graph.values} for graph in self.graphs)
        self.old_uses, self.new_uses = map(_uses, self.graphs)
        self.above = cache(self._above)
        self.below = cache(self._below)

    def agreement(self, was: str, now: str, kept: Mapping[str, str]) -> int:
        """Count the matched neighbours that two values share. Returns -1 if theirs conflict."""
        old = [*enumerate(self.old[was].inputs), *self.old_uses[was]]
        new = [*enumerate(self.new[now].inputs), *self.new_uses[now]]
        expected = {(position, kept[name]) for position, name in old if name in kept}
        if shared := expected.intersection(new):
            return len(shared)
        return -1 if expected and any(name in kept.values() for _, name in new) else 0

    def similarity(self, was: str, now: str) -> float:
        return self.above(was, now, _REACH) + self.below(was, now, _REACH)

    def _above(self, was: str, now: str, reach: int) -> float:
        """Score the similarity of what two values are computed from, `reach` edges deep."""
        old = self.old[was]
        new = self.new[now]
        operands = zip(old.inputs, new.inputs, strict=False) if reach else ()
        further = sum(self.above(*pair, reach - 1) for pair in operands) / (len(old.inputs) or 1)
        is_same = _label(old) == _label(new)
        return is_same + _DECAY * further if old.inputs else is_same / (1 - _DECAY)

    def _below(self, was: str, now: str, reach: int) -> float:
        """Score the similarity of what is computed from two values, `reach` edges deep."""
        old_uses = self.old_uses[was]
        new_uses = self.new_uses[now]
        further = 0.0
        if reach:
            for position, user in old_uses:
                peers = (other for place, other in new_uses if place == position)
                further += max((self.below(user, peer, reach - 1) for peer in peers), default=0)
        further /= max(len(old_uses), len(new_uses), 1)
        if was in self.graphs[0].results and now in self.graphs[1].results:
            further = 1 / (1 - _DECAY)
        return (_label(self.old[was]) == _label(self.new[now])) + _DECAY * further


def _uses(graph: Graph) -> dict[str, list[tuple[int, str]]]:
    """Return, for each value, the operand position and the name of each value that takes it."""
    uses = defaultdict(list)
    for value in graph.values:
        for position, name in enumerate(value.inputs):
            uses[name].append((position, value.name))
    return uses
