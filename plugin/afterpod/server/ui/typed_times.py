"""Reads what is typed into a time box: an age, or a UTC time in any form that the pages print."""

import re
from collections.abc import Callable

from afterpod.query.model import parse_time
from afterpod.runtime import times

_PRINTED = re.compile(
    r"(?P<day>(?:\d{4}-)?\d\d-\d\d)?[ T]*(?P<clock>\d?\d:\d\d(?::\d\d(?:\.\d{1,9})?)?)?Z?"
)
_FIRST, _LAST = "00:00:00.000000000Z", "23:59:59.999999999Z"
_DAY_SECONDS = 86400
# This close to the time on the screen, a time on the other side of midnight is the one meant.
_ACROSS_MIDNIGHT_SECONDS = 6 * 3600


def typed_time(text: str, is_end: bool = False, near: str | None = None) -> str:
    """With `is_end`, a day or a minute means its last moment. A missing day is that of `near`."""
    text = re.sub(r"\s*(utc|ago)$", "", text, flags=re.IGNORECASE)
    if text.lower() == "now":
        return times.now()
    if not ((printed := _PRINTED.fullmatch(text)) and any(printed.groups())):
        return parse_time(text)
    day, clock = printed.groups("")
    day = (near or times.now())[: 10 - len(day)] + day
    clock = "0" * (clock[1:2] == ":") + clock
    try:
        return times.normalized(f"{day}T{clock}{(_LAST if is_end else _FIRST)[len(clock) :]}")
    except ValueError:
        raise ValueError(f"there is no such time as {text!r}") from None


def time_in_log(text: str, near: str, is_in_log: Callable[[str], bool]) -> str:
    """Give a time without a day the day of `near`, or a neighbouring one that fits better."""
    days = (times.shifted(near, days * _DAY_SECONDS) for days in (0, -1, 1))
    same_day, *others = (typed_time(text, near=day) for day in days)

    def rank(time: str) -> tuple[bool, float]:
        distance = abs(times.seconds_between(near, time))
        if time == same_day:
            distance = min(distance, _ACROSS_MIDNIGHT_SECONDS)
        return not is_in_log(time), distance

    return min(same_day, *others, key=rank)
