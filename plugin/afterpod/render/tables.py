"""Tables in kubectl's layout, and colour. All text goes through `printable` here."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click

from afterpod.causes import Cause, tone_of
from afterpod.render.terminal import printable
from afterpod.runtime import times

GAP = "   "


def wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (
        sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    )


def paint(text: str, style: str | None) -> str:
    """Escape and style text. `style` is a colour, `bold` or `dim`."""
    text = printable(text)
    if not (style and text and wants_colour()):
        return text
    if style in ("bold", "dim"):
        return click.style(text, bold=style == "bold" or None, dim=style == "dim" or None)
    return click.style(text, fg=style)


def colour_of(cause: Cause | None) -> str:
    return {"good": "green", "live": "cyan", "stopped": "yellow", "bad": "red"}[tone_of(cause)]


class Styled(NamedTuple):
    text: str
    style: str | None


Cell = str | int | Styled | None


def _styled(cell: Cell) -> Styled:
    text, style = cell if isinstance(cell, Styled) else ("" if cell is None else str(cell), None)
    return Styled(printable(" ".join(text.split())), style)


def table(header: Sequence[str], rows: Iterable[Sequence[Cell]], blank: str = "-") -> list[str]:
    """Lay out rows, omitting columns that are empty in every row, and a header with no names."""
    cells = [[_styled(cell) for cell in row] for row in rows]
    used = [at for at in range(len(header)) if any(row[at].text for row in cells)]
    if any(header):
        cells.insert(0, [Styled(name, "bold") for name in header])
    widths = {at: max(len(row[at].text or blank) for row in cells) for at in used}
    return [
        GAP.join(
            paint(text, row[at].style) + " " * (widths[at] - len(text))
            for at in used
            for text in [row[at].text or blank]
        ).rstrip()
        for row in cells
    ]


def section(title: str, lines: list[str]) -> list[str]:
    """Indent lines that are already printable under a title, or give nothing if there are none."""
    return ["", paint(title, "bold"), *(f"  {line}" for line in lines)] if lines else []


def age(time: str, now: str) -> str:
    return times.duration_text(times.seconds_between(time, now))


def clock(time: str) -> str:
    return f"{time[:10]} {time[11:19]}"
