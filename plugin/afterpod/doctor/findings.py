"""What a check has to say, and how that is shown."""

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

import click

from afterpod.render.terminal import printable

_COLOURS = {"ok": "green", "skip": None, "warn": "yellow", "FAIL": "red"}
_NAME_WIDTH = 12


class Finding(NamedTuple):
    level: Literal["ok", "skip", "warn", "FAIL"]
    text: str
    mend: str = ""


def ok(text: str) -> Finding:
    return Finding("ok", text)


def skipped(text: str) -> Finding:
    return Finding("skip", text)


def warning(text: str, mend: str) -> Finding:
    return Finding("warn", text, mend)


def failure(text: str, mend: str) -> Finding:
    return Finding("FAIL", text, mend)


def show(check: str, findings: Iterable[Finding]) -> bool:
    """Prints each as it comes, and says whether all passed."""
    has_passed = True
    colours = False if os.environ.get("NO_COLOR") else None
    for level, text, mend in findings:
        mark = click.style(f"{level:<5}", fg=_COLOURS[level])
        click.echo(f"{mark}{check:<{_NAME_WIDTH}} {printable(text)}", color=colours)
        if mend:
            click.echo(f"{'':<{5 + _NAME_WIDTH}} To mend it: {printable(mend)}")
        has_passed &= level != "FAIL"
    return has_passed
