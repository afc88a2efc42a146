"""The result of a check, and how it is printed."""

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
    fix: str = ""


def ok(text: str) -> Finding:
    return Finding("ok", text)


def skipped(text: str) -> Finding:
    return Finding("skip", text)


def warning(text: str, fix: str) -> Finding:
    return Finding("warn", text, fix)


def failure(text: str, fix: str) -> Finding:
    return Finding("FAIL", text, fix)


def show(check: str, findings: Iterable[Finding]) -> bool:
    """Print each finding as it arrives, and return whether none failed."""
    has_passed = True
    colours = False if os.environ.get("NO_COLOR") else None
    for level, text, fix in findings:
        mark = click.style(f"{level:<5}", fg=_COLOURS[level])
        click.echo(f"{mark}{check:<{_NAME_WIDTH}} {printable(text)}", color=colours)
        if fix:
            click.echo(f"{'':<{5 + _NAME_WIDTH}} Fix: {printable(fix)}")
        has_passed &= level != "FAIL"
    return has_passed
