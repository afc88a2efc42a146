"""Times as nanoseconds since 1970, and as the fixed-width text that sorts the same way."""

import re
import struct
import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

SECOND = 1_000_000_000
# The year 9999, past which the text would lose its fixed width.
LATEST = 253_402_300_800 * SECOND - 1

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_RFC3339 = re.compile(
    r"(\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d)(?:\.(\d+))?([Zz]|[+-]\d\d:?\d\d)", re.ASCII
)
_SHAPE = b"0000-00-00T00:00:00.000000000Z\n"
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_each_second = struct.Struct("19s12x").iter_unpack


@lru_cache(maxsize=4096)
def second_text(seconds: int) -> str:
    """Format as `2026-01-01T00:00:00`. Cached, since consecutive lines share this part."""
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def to_text(nanoseconds: int) -> str:
    seconds, fraction = divmod(min(max(nanoseconds, 0), LATEST), SECOND)
    return f"{second_text(seconds)}.{fraction:09d}Z"


@lru_cache(maxsize=4096)
def _seconds(clock: str, zone: str) -> int:
    return (datetime.fromisoformat((clock + zone).upper()) - _EPOCH) // timedelta(seconds=1)


@lru_cache(maxsize=4096)
def from_text(text: str) -> int:
    """Parse RFC 3339 with any offset and any number of digits. Raises ValueError."""
    match = _RFC3339.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:40]!r} is not a time such as 2026-01-31T08:00:00Z")
    clock, fraction, zone = match.groups("")
    return _seconds(clock, zone) * SECOND + int(fraction[:9].ljust(9, "0"))


def normalized(text: str) -> str:
    return to_text(from_text(text))


def are_normalized(joined: bytes, count: int = 1) -> bool:
    """Whether `count` times, with newlines between them, are all as `to_text` writes them.

    It takes no Python step for each time.
    """
    lines = joined + b"\n"
    has_shape = lines.translate(_DIGITS_TO_ZERO) == _SHAPE * count
    return has_shape and all(map(_is_second, set(_each_second(lines))))


@lru_cache(maxsize=4096)
def _is_second(field: tuple[bytes]) -> bool:
    text = field[0].decode()
    try:
        return text >= "1970" and datetime.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def shifted(text: str, seconds: float) -> str:
    return to_text(from_text(text) + round(seconds * SECOND))


def seconds_between(earlier: str, later: str) -> float:
    return (from_text(later) - from_text(earlier)) / SECOND


def now() -> str:
    return to_text(time.time_ns())


def duration_text(seconds: float) -> str:
    """Format with the two largest units, as kubectl shows ages: 45s, 3m20s, 2h5m, 3d4h."""
    whole = max(int(seconds), 0)
    for large, large_unit, small, small_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{large_unit}" + (f"{rest}{small_unit}" if rest else "")
    return f"{whole}s"
