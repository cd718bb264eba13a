"""The animation of `mk.accesses` as a GIF."""

import io
from pathlib import Path

import numpy as np

from mlckit import display
from mlckit.checks.accesses import Accesses
from mlckit.ir.records import Loop
from mlckit.views.animation import MAX_FRAMES, corner
from mlckit.views.nest import nest_text

_PICTURES, _MILLISECONDS = 150, 100
_LINE, _GRID, _MARGIN = 20, 192, 16  # pixels
# Untouched, read earlier, written earlier, read now, written now.
_COLOURS = np.array(
    [(238, 240, 245), (190, 212, 242), (247, 214, 186), (22, 96, 201), (179, 74, 0)], np.uint8
)


@display.gif.register
def _gif(accesses: Accesses) -> bytes:
    import matplotlib
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), 14)
    film, rows, lines = (
        accesses.film(MAX_FRAMES),
        accesses.nest.rows,
        nest_text(accesses.nest).split("\n"),
    )
    top = _MARGIN + _LINE * (len(lines) + 2)
    width = max(
        len(accesses.buffers) * (_GRID + _MARGIN),
        *(int(font.getlength(t)) + _MARGIN for t in lines),
        520,
    )
    states = [np.zeros(buffer.sizes, np.uint8) for buffer in accesses.buffers]
    event_steps, total = film.steps[film.events[:, 0]], int(film.steps.max(initial=0)) + 1
    pictures, done = [], 0

    for step in np.unique(np.linspace(0, total - 1, _PICTURES).astype(int)):
        stop = int(np.searchsorted(event_steps, step, "right"))
        for state in states:
            state[state > 2] -= 2
        for _, site, index, _ in film.events[done:stop].tolist():
            buffer, verb = film.sites[site]
            states[buffer].flat[index] = 4 if verb == "writes" else 3
        done = stop

        picture = Image.new("RGB", (width + _MARGIN, top + _GRID + _LINE + _MARGIN), "white")
        draw, caption = ImageDraw.Draw(picture), ""
        for number, *values in film.frames[np.searchsorted(film.steps, step) :][:1].tolist():
            row, loops = film.statements[number]
            draw.rectangle(
                (8, _MARGIN + row * _LINE - 2, width + 8, _MARGIN + (row + 1) * _LINE - 2),
                "#fdf0c8",
            )
            pairs = zip((rows[n] for n in loops), values, strict=False)
            caption = " ".join(f"{loop.name}={v}" for loop, v in pairs if isinstance(loop, Loop))
        count = f"step {step + 1:,} of {'' if film.complete else 'the first '}{total:,}"
        for n, text in enumerate([*lines, "", f"{count}   {caption}"]):
            draw.text((_MARGIN, _MARGIN + n * _LINE - 6 * (n > len(lines))), text, "#1c2130", font)
        for n, (param, state) in enumerate(zip(accesses.buffers, states, strict=True)):
            plane, name = corner(param.name, state)
            cell, left = min(24, _GRID // max(plane.shape)), _MARGIN + n * (_GRID + _MARGIN)
            pixels = _COLOURS[plane].repeat(cell, 0).repeat(cell, 1)
            if cell > 4:
                pixels[::cell] = pixels[:, ::cell] = 255
            draw.text((left, top), name, "#1c2130", font)
            picture.paste(Image.fromarray(pixels), (left, top + _LINE))
        pictures.append(picture)

    pictures[0].save(
        stream := io.BytesIO(),
        "GIF",
        save_all=True,
        append_images=pictures[1:],
        duration=_MILLISECONDS,
        loop=0,
    )
    return stream.getvalue()
