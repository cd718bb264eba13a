"""The animation of `mk.accesses`, and the still pictures of evaluation order."""

import base64
import io
import json
import zlib
from typing import Any

import numpy as np

from mlckit import display
from mlckit.checks.accesses import Accesses, Film
from mlckit.checks.evidence import element
from mlckit.ir.program import Array, describe
from mlckit.ir.records import Loop
from mlckit.views.nest import nest_html
from mlckit.views.page import render
from mlckit.views.tables import Table

MAX_FRAMES = 300_000
_MAX_DATA_BYTES = 700_000
WINDOW = 64  # elements a side


def _misses_table(accesses: Accesses) -> Table:
    cache, misses = accesses.cache, accesses.misses()
    rows = [(b.name, describe(b.dtype, b.shape), f"{misses[b.name]:,}") for b in accesses.buffers]
    note = (
        f"A model, not a measurement: one LRU cache of {cache.size:,} bytes, "
        f"with {cache.line}-byte lines and {cache.ways} ways."
    )
    return Table("Modelled cache misses", ("buffer", "", "misses in the whole run"), rows, note)


@display.text.register
def _accesses_text(accesses: Accesses) -> str:
    return _misses_table(accesses).text()


@display.html.register
def _accesses_html(accesses: Accesses) -> str:
    limit = MAX_FRAMES
    while len(data := _encode(accesses, film := accesses.film(limit))) > _MAX_DATA_BYTES:
        limit = len(film.frames) // 4
    return render(
        "accesses.html", nest=nest_html(accesses.nest), data=data, table=_misses_table(accesses)
    )


def _encode(accesses: Accesses, film: Film) -> str:
    frame, site, index, missed = film.events.T
    # A site moves in a steady rhythm, so its differences compress to almost nothing.
    moves = np.zeros_like(index)
    for number in range(len(film.sites)):
        moves[site == number] = np.diff(index[site == number], prepend=0)
    loops = np.diff(film.frames, axis=0, prepend=0)
    columns = [
        np.diff(film.steps, prepend=0),
        *loops.T,
        np.diff(frame, prepend=0),
        site,
        moves,
        missed,
    ]
    packed = zlib.compress(np.concatenate(columns).astype("<i4").tobytes())
    rows = enumerate(accesses.nest.rows)
    data = {
        "buffers": [{"name": buffer.name, "shape": buffer.shape} for buffer in accesses.buffers],
        "loops": {
            n: {"name": row.name, "kind": row.kind} for n, row in rows if isinstance(row, Loop)
        },
        **{"statements": film.statements, "sites": film.sites, "complete": film.complete},
        **{"frames": film.frames.shape, "events": len(film.events), "window": WINDOW},
        "packed": base64.b64encode(packed).decode(),
    }
    return json.dumps(data, separators=(",", ":"))


def corner(name: str, array: Array) -> tuple[Array, str]:
    """The first rows and columns of the first slice, and a caption that says so."""
    shown: list[Any] = [*[0] * (array.ndim - 2), *(slice(WINDOW),) * min(2, array.ndim)]
    parts = (
        f"0:{min(WINDOW, n)}" if isinstance(s, slice) else s
        for s, n in zip(shown, array.shape, strict=True)
    )
    plane = np.atleast_2d(array[tuple(shown)])
    return plane, name if plane.size == array.size else element(name, parts)


def order_pictures(order: dict[str, Array]) -> list[tuple[str, str, int, int]]:
    """For each buffer: a caption, and an image with its size. Dark is early, and light late."""
    from matplotlib import colormaps, image

    pictures = []
    for name, times in order.items():
        plane, caption = corner(name, times)
        rank = np.unique(plane, return_inverse=True)[1].reshape(plane.shape)
        colours = colormaps["viridis"](rank / max(1, rank.max()))
        colours[plane == 0] = 0
        image.imsave(stream := io.BytesIO(), colours, format="png", metadata={"Software": ""})
        scale = min(12, 128 // max(plane.shape))
        source = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
        pictures.append((caption, source, plane.shape[1] * scale, max(8, plane.shape[0] * scale)))
    return pictures
