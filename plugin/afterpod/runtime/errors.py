"""The errors that a user can act on. Their text is shown as it is, with no traceback."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class AfterpodError(Exception):
    """Something outside afterpod is wrong. The message names it, and says how to fix it."""


class UsageError(AfterpodError):
    """The settings contradict each other or cannot be read."""


class WaitTimeoutError(AfterpodError):
    """The target had not ended when the timeout passed."""


def parsed(parse: Callable[[Any], T], value: object, name: str = "") -> T:
    """Apply a parser of settings to a value that came from no flag."""
    try:
        return parse(value)
    except ValueError as error:
        raise UsageError(f"{name}: {error}" if name else str(error)) from None
