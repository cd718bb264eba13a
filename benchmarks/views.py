"""A playground move beside the whole stepper, and the cache model beside plain Python."""

from collections.abc import Iterator

import programs
from common import Row, side_by_side
from stepper import twenty_steps

import mlckit as mk

N = 256


def python_misses() -> int:
    """The same LRU cache, over the accesses of the same matmul."""
    sets: list[list[int]] = [[] for _ in range(64)]
    misses = 0
    for i in range(N):
        for j in range(N):
            c = (2 * N * N + i * N + j) >> 4
            for k in range(N):
                for tag in (c, (i * N + k) >> 4, (N * N + k * N + j) >> 4, c):
                    lines = sets[tag & 63]
                    if tag in lines:
                        lines.remove(tag)
                    else:
                        misses += 1
                        del lines[:-7]
                    lines.append(tag)
    return misses


def run() -> Iterator[Row]:
    ground = mk.playground(twenty_steps().start)
    for _ in range(19):
        ground.primitive.value = (
            "cache_read" if len(ground.fields["block"].options) < 5 else "unroll"
        )
        ground.apply()
    assert len(mk.steps(ground.sch)) == 19
    ground.primitive.value = "split"
    ground.fields["loop"].index = len(ground.fields["loop"].options) - 1

    def move() -> None:
        ground.apply()
        assert not ground.message.value
        ground.undo()
        ground.fields["loop"].index = len(ground.fields["loop"].options) - 1

    ours, peer = side_by_side(move, lambda: mk.steps(ground.sch)._repr_html_())
    yield Row(
        "20th playground move and its undo",
        ours * 1e3,
        "the whole stepper",
        peer * 1e3,
        "ms",
        "≤ 100 ms",
    )

    counts: list[int] = []
    ours, peer = side_by_side(
        lambda: counts.append(sum(mk.accesses(programs.matmul(N, N, N)).misses().values())),
        lambda: counts.append(python_misses()),
        repeats=3,
    )
    assert len(set(counts)) == 1
    yield Row(
        "cache model, 256³ matmul", ours * 1e3, "LRU in plain Python", peer * 1e3, "ms", "≤ 2000 ms"
    )
