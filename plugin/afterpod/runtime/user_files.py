"""Reads the small files that users write, such as keys and lists of users."""

import json
import re
from pathlib import Path

from afterpod.runtime.errors import AfterpodError, UsageError


def expanded(path: Path) -> Path:
    """Expand `~`, which no shell has done in a config file, a variable or `--flag=~/x`."""
    if str(path).startswith("$"):
        raise ValueError(f"{path}: variables are not expanded here; write the path, or use ~")
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path}: no home folder is known for {path.parts[0]}") from None


def lines_of(path: Path) -> dict[int, str]:
    """Return the lines that are not blank, without the spaces around them, by their number."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise AfterpodError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not text: save it as UTF-8") from None
    stripped = (line.strip(" \t") for line in re.split(r"\r*\n|\r", text))
    if not (lines := {number: line for number, line in enumerate(stripped, 1) if line}):
        raise UsageError(f"{path} is empty")
    return lines


def secret_in(path: Path) -> str:
    if len(lines := lines_of(path)) > 1:
        raise UsageError(f"{path} must hold the secret alone, on one line")
    return lines.popitem()[1]
