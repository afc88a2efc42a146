"""Tables in kubectl's layout, and colour. All text goes through `printable` here."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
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


def _text(cell: Cell) -> str:
    if isinstance(cell, str) and " " not in cell and cell.isprintable():  # as most names are
        return cell
    text = "" if cell is None else cell.text if isinstance(cell, Styled) else str(cell)
    return printable(" ".join(text.split()))


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[Cell]],
    blank: str = "-",
    widths: dict[int, int] | None = None,
) -> list[str]:
    """Lay out rows, omitting columns that are empty in every row, and a header with no names.

    `widths` carries the columns over from an earlier part of the same table.
    """
    widths, columns = {} if widths is None else widths, []
    rows = list(rows)
    for at, cells in enumerate(zip(*rows, strict=True)):
        texts = {cell: _text(cell) for cell in set(cells)}  # most columns have few values
        if not (any(texts.values()) or at in widths):
            continue
        if any(header):
            cells, texts[title] = (title := Styled(header[at], "bold"), *cells), header[at]
        width = widths[at] = max(widths.get(at, 0), len(blank), *map(len, texts.values()))
        for cell, text in texts.items():
            text = text or blank
            shown = paint(text, cell.style) if type(cell) is Styled else text
            texts[cell] = shown + " " * (width - len(text))
        columns.append(map(texts.__getitem__, cells))
    lines = [GAP.join(line).rstrip() for line in zip(*columns, strict=True)]
    return lines or [""] * (len(rows) + any(header))


def section(title: str, lines: list[str]) -> list[str]:
    """Indent lines that are already printable under a title, or give nothing if there are none."""
    return ["", paint(title, "bold"), *(f"  {line}" for line in lines)] if lines else []


def age(time: str, now: str) -> str:
    return times.duration_text(times.seconds_between(time, now))


def ages(now: str) -> Callable[[str], str]:
    """`age` for a long list. Past a day it is in whole hours, so most rows share theirs."""
    day_ago, minute = times.shifted(now, -86400 - 3600), now[14:]
    by_hour = cache(
        lambda hour, is_later: age(f"{hour}:{'59:59.999999999Z' if is_later else minute}", now)
    )
    return lambda time: by_hour(time[:13], time[14:] > minute) if time < day_ago else age(time, now)


def clock(time: str) -> str:
    return f"{time[:10]} {time[11:19]}"
