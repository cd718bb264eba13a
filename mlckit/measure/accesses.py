"""`mk.accesses`, which shows the order of a program's memory accesses and their cache misses.

Nothing is stored up front. Each question compiles and runs the program with the log that it needs.
"""

import base64
import io
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mlckit.core.arrays import allocate, guarded_copy
from mlckit.core.changes import coloured_like
from mlckit.core.compiling import CpuCode, this_processor
from mlckit.core.display import Displayed, Table, data_url, render
from mlckit.core.folding import rows_of_animation
from mlckit.core.inputs import with_inputs
from mlckit.core.limits import MAX_ELEMENTS, too_large
from mlckit.core.listing import NestPicture, nest_text
from mlckit.core.sanitizer import sanitize
from mlckit.core.steps import Schedule, current_listing
from mlckit.ir.cost import read_cost
from mlckit.ir.findings import ENDS_A_RUN, Finding, KernelError, Unsupported, element
from mlckit.ir.kernels import is_tirx
from mlckit.ir.nest import read_nest
from mlckit.ir.program import Module, Program, isolated, pick_function
from mlckit.ir.records import Array, Loop, Nest, Param, Statement, describe
from mlckit.ir.rewriter import PIPELINE
from mlckit.ir.signature import parameters, specialize
from mlckit.measure.access_log import Cache, Traced, TraceOptions, add_tracing

MAX_INDICES = 2**25  # from one call of `reads` or `writes`
MAX_STATEMENTS = 3 * 10**8
MAX_FRAMES = 300_000
_MAX_DATA_BYTES = 700_000
WINDOW = 64  # elements a side


_PICTURES = 150  # in a GIF
_MILLISECONDS = 100  # for each picture
_LINE = 20  # pixels, like the next two
_GRID = 192
_MARGIN = 16
_TEXT_COLOUR = "#1c2130"
# Untouched, read earlier, written earlier, read now, written now.
_COLOURS = np.array(
    [(238, 240, 245), (190, 212, 242), (247, 214, 186), (22, 96, 201), (179, 74, 0)], np.uint8
)


@dataclass(frozen=True)
class Animation:
    """The first part of a run, for playback.

    A frame is one execution of a statement. A step is one frame, or the frames of all lanes of a
    vector.
    """

    statements: list[tuple[int, list[int]]]  # a row of the nest, and the rows of its loops
    sites: tuple[tuple[int, str], ...]
    frames: Array  # the statement's number, then its loops' values
    steps: Array  # each frame's step
    events: Array  # the frame, the site, the flat index, and whether it missed
    complete: bool


class Accesses(Displayed):
    """The result of `mk.accesses`. It displays as an animation, and can be saved as a GIF."""

    def __init__(self, module: Module, given: list[Array], cache: Cache, nest: Nest) -> None:
        self.nest = nest
        self.module = module
        self.cache = cache
        self._given = given
        _require_traceable(module, given)
        self._misses: dict[Cache, dict[str, int]] = {}

    @cached_property
    def buffers(self) -> tuple[Param, ...]:
        """The program's parameters, followed by the buffers that it allocates."""
        return add_tracing(self.module, TraceOptions()).buffers

    def reads(self, buffer: str) -> Array:
        """Return the indices of a buffer's reads in order, with the shape (reads, axes).

        Args:
            buffer: The buffer's name.

        Example:
            mk.accesses(mk.ops.matmul(4, 4, 4)).reads("B")[:4]
        """
        return self._indices(buffer, "reads")

    def writes(self, buffer: str) -> Array:
        """Return the indices of a buffer's writes in order, with the shape (writes, axes).

        Args:
            buffer: The buffer's name.

        Example:
            mk.accesses(mk.ops.matmul(4, 4, 4)).writes("C")[:4]
        """
        return self._indices(buffer, "writes")

    def misses(
        self, size: int | None = None, line: int | None = None, ways: int | None = None
    ) -> dict[str, int]:
        """Return each buffer's misses in a model LRU, write-allocate cache.

        Args:
            size: The cache's size in bytes. Each default is the value given to `mk.accesses`.
            line: The size of a cache line in bytes.
            ways: The cache's associativity.

        Example:
            mk.accesses(mk.ops.matmul(32, 32, 32)).misses(size=1024)
        """
        changes = {"size": size, "line": line, "ways": ways}
        cache = replace(self.cache, **{name: n for name, n in changes.items() if n is not None})
        if cache not in self._misses:
            traced, logs = self._run(TraceOptions(cache))
            counts = zip(traced.buffers, logs["misses"].tolist(), strict=False)
            self._misses[cache] = {buffer.name: count for buffer, count in counts}
        return dict(self._misses[cache])

    def first_touches(self) -> dict[str, Array]:
        """Return, by buffer, the time of each element's first access, or 0 if it has none."""
        traced, logs = self._run(TraceOptions(first_touches=True))
        return {b.name: logs[f"first {n}"].reshape(b.sizes) for n, b in enumerate(traced.buffers)}

    def animation(self, limit: int) -> Animation:
        """Run the program for up to `limit` frames, and return them in playback order."""
        traced, logs = self._run(TraceOptions(self.cache, frames=limit))
        frames = logs["frames"][: logs["counts"][0]]
        events = logs["events"][: logs["counts"][1]]
        complete = len(frames) < limit and len(events) < len(logs["events"]) - 1
        identities = (row.node if isinstance(row, Statement) else row.id for row in self.nest.rows)
        rows = {identity: n for n, identity in enumerate(identities)}
        statements = [
            (rows.get(node, -1), [rows[i] for i in ids]) for node, ids in traced.statements
        ]

        # The lanes of a vector ran one after another. Give each the time of the first.
        times = np.arange(len(frames))
        for number, (_, loops) in enumerate(traced.statements):
            others = [1 + n for n, i in enumerate(loops) if self.nest.loops[i].kind != "vectorized"]
            if len(others) < len(loops):
                own_frames = np.flatnonzero(frames[:, 0] == number)
                mix = np.random.default_rng(0).integers(2**62, size=len(others))
                # One number stands for the values of the other loops.
                iteration = frames[own_frames][:, others] @ mix
                _, first, group = np.unique(iteration, return_index=True, return_inverse=True)
                times[own_frames] = own_frames[first][group]
        order = np.argsort(times, kind="stable")
        events = events[events[:, 0] >= 0]
        events[:, 0] = np.argsort(order)[events[:, 0]]
        events = events[np.argsort(events[:, 0], kind="stable")]
        steps = np.unique(times[order], return_inverse=True)[1]
        return Animation(statements, traced.sites, frames[order], steps, events, complete)

    def _indices(self, name: str, verb: str) -> Array:
        """Run the program, and return the indices of one buffer's reads or writes."""
        shapes = {buffer.name: buffer.sizes for buffer in self.buffers}
        if name not in shapes:
            raise ValueError(f"The buffers are {', '.join(shapes)}. There is no {name!r}.")
        _, logs = self._run(TraceOptions(indices=(name, verb, MAX_INDICES)))
        count = int(logs["counts"][1])
        if count > MAX_INDICES:
            raise ValueError(
                f"{name} has {count:,} {verb}; the limit is {MAX_INDICES:,}. Use a smaller size."
            )
        if not shapes[name]:
            return np.zeros((count, 0), int)
        return np.column_stack(np.unravel_index(logs["indices"][:count], shapes[name]))

    def _run(self, wanted: TraceOptions) -> tuple[Traced, dict[str, Array]]:
        """Instrument, compile and run the program.

        Returns the instrumented program and its logs.
        """
        traced = add_tracing(self.module, wanted)
        outputs = parameters(self.module)[len(self._given) :]
        blanks = [allocate(param.sizes, param.dtype) for param in (*outputs, *traced.extra)]
        compiled = CpuCode(traced.module, this_processor(), PIPELINE, **{"opt-level": 1})
        compiled.bind([*map(guarded_copy, self._given), *blanks])()
        # The logs come first, so they win over a scratch buffer of the same name.
        named = zip(traced.extra, blanks[len(outputs) :], strict=True)
        return traced, {param.name: array for param, array in reversed(list(named))}

    def as_text(self) -> str:
        return _misses_table(self).text()

    def as_html(self) -> str:
        limit = MAX_FRAMES
        while True:
            animation = self.animation(limit)
            data = _encode(self, animation)
            if len(data) <= _MAX_DATA_BYTES:
                break
            limit = len(animation.frames) // 4
        nest = NestPicture(self.nest, {}, rows_of_animation(self.nest)).html()
        short = len(self.buffers) <= 3 and len(self.nest.rows) <= 14  # so it needs less room
        return render("accesses.html", nest=nest, data=data, table=_misses_table(self), short=short)

    def as_gif(self) -> bytes:
        import matplotlib
        from PIL import Image, ImageDraw, ImageFont

        font = ImageFont.truetype(
            Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), 14
        )
        animation = self.animation(MAX_FRAMES)
        rows = self.nest.rows
        lines = nest_text(self.nest).split("\n")
        top = _MARGIN + _LINE * (len(lines) + 2)
        text_width = max(int(font.getlength(line)) for line in lines) + _MARGIN
        width = max(len(self.buffers) * (_GRID + _MARGIN), text_width, 520)
        states = [np.zeros(buffer.sizes, np.uint8) for buffer in self.buffers]
        event_steps = animation.steps[animation.events[:, 0]]
        total = int(animation.steps.max(initial=0)) + 1
        pictures = []
        done = 0

        for step in np.unique(np.linspace(0, total - 1, _PICTURES).astype(int)):
            stop = int(np.searchsorted(event_steps, step, "right"))
            for state in states:
                state[state > 2] -= 2
            for _, site, index, _ in animation.events[done:stop].tolist():
                buffer, verb = animation.sites[site]
                states[buffer].flat[index] = 4 if verb == "writes" else 3
            done = stop

            picture = Image.new("RGB", (width + _MARGIN, top + _GRID + _LINE + _MARGIN), "white")
            draw = ImageDraw.Draw(picture)
            caption = ""
            first = np.searchsorted(animation.steps, step)
            for number, *values in animation.frames[first : first + 1].tolist():
                row, loops = animation.statements[number]
                y = _MARGIN + row * _LINE - 2
                draw.rectangle((8, y, width + 8, y + _LINE), "#fdf0c8")
                pairs = zip((rows[n] for n in loops), values, strict=False)
                caption = " ".join(
                    f"{loop.name}={v}" for loop, v in pairs if isinstance(loop, Loop)
                )
            count = f"step {step + 1:,} of {'' if animation.complete else 'the first '}{total:,}"
            for n, text in enumerate(lines):
                draw.text((_MARGIN, _MARGIN + n * _LINE), text, _TEXT_COLOUR, font)
            draw.text((_MARGIN, top - _LINE - 6), f"{count}   {caption}", _TEXT_COLOUR, font)
            for n, (param, state) in enumerate(zip(self.buffers, states, strict=True)):
                plane, name = _corner(param.name, state)
                cell = min(24, _GRID // max(plane.shape))
                left = _MARGIN + n * (_GRID + _MARGIN)
                pixels = _COLOURS[plane].repeat(cell, 0).repeat(cell, 1)
                if cell > 4:
                    pixels[::cell] = pixels[:, ::cell] = 255
                draw.text((left, top), name, _TEXT_COLOUR, font)
                picture.paste(Image.fromarray(pixels), (left, top + _LINE))
            pictures.append(picture)

        stream = io.BytesIO()
        cover, *rest = pictures
        cover.save(stream, "GIF", save_all=True, append_images=rest, duration=_MILLISECONDS, loop=0)
        return stream.getvalue()


def accesses(
    program: Program,
    *,
    func: str | None = None,
    inputs: Sequence[Any] | None = None,
    size: int = Cache.size,
    line: int = Cache.line,
    ways: int = Cache.ways,
) -> Accesses:
    """Show the order in which a program accesses its buffers, and count its cache misses.

    Args:
        program: A loop program or a schedule. For a TIRx kernel, use `mk.threads`.
        func: The function to run, if the module has several.
        inputs: The input arrays. By default they are random.
        size: The model cache's size in bytes.
        line: The size of a cache line in bytes.
        ways: The cache's associativity.

    Example:
        mk.accesses(mk.ops.matmul(8, 8, 8), size=512)
    """
    cache = Cache(size, line, ways)
    module = isolated(program, func)
    if is_tirx(module["main"]):
        cause = "mk.accesses plays one thread after another, which a TIRx kernel does not allow."
        raise KernelError([Finding("unsupported", cause, advice="Draw it with mk.threads.")])
    _require_small(module)  # before its inputs are allocated
    module, given = with_inputs(module, inputs)
    module = specialize(module, given)
    _require_small(module)  # again, now that symbolic sizes are known
    nest = read_nest(module, "main")
    if isinstance(program, Schedule):  # take the stepper's colours
        (known,) = current_listing(program, pick_function(program, func)[1]).nests
        nest = coloured_like(nest, known)
    return Accesses(module, given, cache, nest)


def order_pictures(order: dict[str, Array]) -> list[tuple[str, str, int, int]]:
    """Draw each buffer's `first_touches`, from dark for early to light for late.

    Returns a (caption, image URL, width, height) tuple for each buffer.
    """
    from matplotlib import colormaps, image

    pictures = []
    for name, times in order.items():
        plane, caption = _corner(name, times)
        rank = np.unique(plane, return_inverse=True)[1].reshape(plane.shape)
        colours = colormaps["viridis"](rank / max(1, rank.max()))
        colours[plane == 0] = 0
        stream = io.BytesIO()
        image.imsave(stream, colours, format="png", metadata={"Software": ""})
        scale = min(12, 128 // max(plane.shape))
        source = data_url("image/png", stream)
        pictures.append((caption, source, plane.shape[1] * scale, max(8, plane.shape[0] * scale)))
    return pictures


def _require_traceable(module: Module, given: list[Array]) -> None:
    """Raise KernelError unless the program can safely run in this process."""
    try:
        findings = sanitize(module, given, 0, indices_only=True).findings
        fatal = [finding for finding in findings if finding.kind in ENDS_A_RUN]
    except Unsupported as construct:
        fatal = [Finding("unsupported", f"The accesses of {construct} cannot be followed.")]
    if fatal:
        raise KernelError(fatal)


def _require_small(module: Module) -> None:
    """Raise KernelError if a program is too large to trace."""
    cost = read_cost(module)
    if cost.statements > MAX_STATEMENTS or cost.elements > MAX_ELEMENTS:
        reason = (
            f"The loops run {cost.statements:,} statements on {cost.elements:,} elements; "
            f"tracing allows {MAX_STATEMENTS:,} and {MAX_ELEMENTS:,}."
        )
        raise KernelError([too_large(reason)])


def _misses_table(accesses: Accesses) -> Table:
    cache = accesses.cache
    misses = accesses.misses()
    rows = [(b.name, describe(b.dtype, b.shape), f"{misses[b.name]:,}") for b in accesses.buffers]
    note = (
        f"A model, not a measurement: one LRU cache of {cache.size:,} bytes, "
        f"with {cache.line}-byte lines and {cache.ways} ways."
    )
    return Table("Modelled cache misses", ("buffer", "", "misses in the whole run"), rows, note)


def _loops(nest: Nest) -> dict[int, dict[str, str]]:
    """Return each loop's name and kind by row. A repeated name gets the name of its first block."""
    loops = {n: row for n, row in enumerate(nest.rows) if isinstance(row, Loop)}
    names = Counter(loop.name for loop in loops.values())

    def name(loop: Loop) -> str:
        inside = [block.name for block in nest.blocks if loop in nest.loops_around(block)]
        return f"{loop.name} around {inside[0]}" if names[loop.name] > 1 and inside else loop.name

    return {n: {"name": name(loop), "kind": loop.kind} for n, loop in loops.items()}


def _encode(accesses: Accesses, animation: Animation) -> str:
    """Return the JSON that accesses.js plays, with the logs delta-encoded and compressed."""
    frame, site, index, missed = animation.events.T
    # A site moves in a steady rhythm, so its differences compress to almost nothing.
    moves = np.zeros_like(index)
    for number in range(len(animation.sites)):
        moves[site == number] = np.diff(index[site == number], prepend=0)
    loops = np.diff(animation.frames, axis=0, prepend=0)
    of_frames = [np.diff(animation.steps, prepend=0), *loops.T]
    of_events = [np.diff(frame, prepend=0), site, moves, missed]
    packed = zlib.compress(np.concatenate(of_frames + of_events).astype("<i4").tobytes())
    data = {
        "buffers": [{"name": buffer.name, "shape": buffer.shape} for buffer in accesses.buffers],
        "loops": _loops(accesses.nest),
        "statements": animation.statements,
        "sites": animation.sites,
        "complete": animation.complete,
        "frames": animation.frames.shape,
        "events": len(animation.events),
        "window": WINDOW,
        "packed": base64.b64encode(packed).decode(),
    }
    return json.dumps(data, separators=(",", ":"))


def _corner(name: str, array: Array) -> tuple[Array, str]:
    """Return the top-left window of an array's first 2-D slice, and a caption for it."""
    leading = [0] * (array.ndim - 2)
    parts = [*leading, *(f"0:{min(WINDOW, size)}" for size in array.shape[-2:])]
    plane = np.atleast_2d(array[tuple(leading)])[:WINDOW, :WINDOW]
    return plane, name if plane.size == array.size else element(name, parts)
