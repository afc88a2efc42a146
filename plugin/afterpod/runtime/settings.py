"""How a setting is declared and read. Each part keeps its own settings in a dataclass of these.

The command line makes a flag, an AFTERPOD_* variable and a config file key of every field.
"""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from afterpod.records import folder_of

T = TypeVar("T")

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?))?B?", re.IGNORECASE)
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|[smhdw])")
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# Only valid addresses: anything else would be taken for a name, and go to DNS or a proxy.
_LOOPBACK = re.compile(r"localhost|::1|127(\.(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])){3}")


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None
    parse: Callable[[str], Any]
    short: str | None
    adds_up: bool


def setting(
    default: T,
    help: str,
    metavar: str | None = None,
    parse: Callable[[str], Any] = str,
    short: str | None = None,
    topic: str | None = None,
    adds_up: bool = False,
) -> T:
    """Declare a setting. A False default makes a switch, and an empty tuple a repeatable flag.

    `parse` raises ValueError with a message for the user. `topic` is its heading in --help, for a
    setting that is in no `section`. With `adds_up`, the flag, the variable and the key all apply.
    """
    option = Option(help, metavar, parse, short, adds_up)
    return dataclasses.field(default=default, metadata={"option": option, "topic": topic})


def section(settings: Callable[[], T], topic: str) -> T:
    """Include another dataclass of settings, whose flags --help lists under `topic`."""
    return dataclasses.field(default_factory=settings, metadata={"topic": topic})


def size(text: str) -> int:
    """Parse a size in bytes, with Kubernetes' units: 1G is 10^9 bytes, and 1Gi is 2^30."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 500Mi or 20G")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def duration(text: str) -> float:
    """Parse a duration in seconds. Only zero needs no unit, since 30 could be seconds or days."""
    parts = _DURATION_PART.findall(text)
    if text != "0" and (not parts or "".join(map("".join, parts)) != text):
        raise ValueError(f"{text!r} is not a duration such as 30s, 1h30m or 14d")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)


def age_limit(text: str) -> float:
    """Parse an age past which records are deleted. There 6m is more often meant as months."""
    if minutes := re.fullmatch(r"(\d+(?:\.\d+)?)m", text):
        days = f"{float(minutes[1]) * 30:g}d"
        raise ValueError(f"{text!r} could be months or minutes: write {days}, or 0h{text}")
    return duration(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def regular_expression(text: str, flags: int = 0) -> re.Pattern[str]:
    try:
        return re.compile(text, flags)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None


def namespace_name(text: str) -> str:
    if folder_of(text) != text:
        raise ValueError(f"{text!r} is not a namespace: use lower-case letters, digits and dashes")
    return text


@dataclass(frozen=True)
class Address:
    host: str = ""
    port: int = 0
    path: str | None = None  # of a unix socket

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.startswith("unix:") and text != "unix:":
            return cls(path=text.removeprefix("unix:"))
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is neither HOST:PORT nor unix:PATH")
        return cls(host.strip("[]"), int(port))

    @property
    def is_local(self) -> bool:
        return self.path is not None or _LOOPBACK.fullmatch(self.host) is not None

    def __str__(self) -> str:
        if self.path is not None:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
