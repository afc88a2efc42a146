"""The settings of `--notify`, and the destinations that they name.

A URL is a secret. It stays inside its `Destination`, and no name, error or log line repeats any
part of it but its scheme.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from afterpod.outputs.notify.notices import STATES
from afterpod.outputs.notify.senders import AppriseSender, Failure, WebhookSender
from afterpod.records import DESTINATION_NAME, Outcome
from afterpod.runtime import metrics
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import setting
from afterpod.runtime.user_files import lines_of

NAME_PREFIX = "notify "
_WEBHOOK = "webhook+"
_GLOB = r"[a-z0-9*?!\[\]-]+"
_CHOICE = rf"(?:(?P<choice>{DESTINATION_NAME.pattern})\s*@\s*)?"
_ENTRY = re.compile(rf"(?:{_CHOICE}(?P<glob>{_GLOB})\s*=\s*)?(?P<url>(?P<scheme>[\w+]+)://.+)")
# Apprise would take these as part of the URL, and send them to its host.
_SECOND_ENTRY = re.compile(rf"[\s,;](?:{_CHOICE}{_GLOB}\s*=\s*)?[\w+]+://")
_COMMENT = re.compile(r"\s#")


def _states(text: str) -> frozenset[str]:
    states = frozenset(name.strip() for name in text.split(","))
    if not states.issubset(STATES):
        raise ValueError(f"give some of {','.join(STATES)}")
    return states


def _file(text: str) -> Path:
    if "://" in text:
        raise ValueError("give the path of a file that holds the URLs, or use --notify")
    return Path(text)


@dataclass(frozen=True, repr=False)
class NotifySettings:
    notify: tuple[str, ...] = setting(
        (),
        "Send a message when a job fails. URL is an Apprise URL or "
        "webhook+https://HOST/PATH, and NAMESPACE a glob. With NAME, only if a job asks for it.",
        "[[NAME@]NAMESPACE=]URL",
    )
    notify_file: Path | None = setting(
        None, "Report failed jobs to the URLs in this file; see --notify.", "FILE", _file
    )
    notify_on: frozenset[str] = setting(
        frozenset({"failed", "stuck"}),
        f"What to report: some of {','.join(STATES)}. [default: failed,stuck]",
        "STATE,...",
        _states,
    )
    notify_no_logs: bool = setting(False, "Leave all that a pod printed out of the messages.")
    notify_command: str = setting(
        "afterpod", "How the messages' readers run afterpod, such as `kubectl afterpod`.", "TEXT"
    )
    page_url: str | None = setting(None, "Link messages to the shared page at this URL.", "URL")


class Destination:
    """One URL. Its name identifies its cursor, so a corrected token keeps what is yet to send."""

    def __init__(self, name: str, glob: str, url: str, place: str, choice: str | None) -> None:
        self.name, self._glob = name, glob
        self.choice = choice  # if set, it gets only the runs whose `afterpod/notify` has this name
        self.takes_records = url.lower().startswith(_WEBHOOK)  # each one, and no summaries
        try:
            self.send = (
                WebhookSender(url[len(_WEBHOOK) :]) if self.takes_records else AppriseSender(url)
            ).send
        except ValueError:
            raise UsageError(
                f"{place} is neither a URL that Apprise accepts nor webhook+https://HOST/PATH: "
                "check its scheme and its parts"
            ) from None

    def wants(self, namespace: str) -> bool:
        return fnmatchcase(namespace, self._glob)

    def describe(self, failure: Failure) -> str:
        return f"{self.name}: cannot send a message: the destination {failure.problem}"


def warn_of_unknown_choices(destinations: list[Destination], outcome: Outcome) -> None:
    offered = {each.choice for each in destinations if each.wants(outcome.namespace)}
    if unknown := [name for name in outcome.notify or () if name not in offered]:
        metrics.warn(
            "notify-choice",
            f"a job in namespace {outcome.namespace} has afterpod/notify: {unknown[0]}, but there "
            f"is no destination {unknown[0]}@{outcome.namespace}=URL, so it is ignored",
        )


def _entries(settings: NotifySettings) -> Iterator[tuple[str, str]]:
    """Yield each entry, after the words by which an error can point at it."""
    for number, entry in enumerate(settings.notify, 1):
        yield f"value {number} of --notify", entry.strip()
    if path := settings.notify_file:
        entries = [(n, line) for n, line in lines_of(path).items() if not line.startswith("#")]
        if not entries:
            raise UsageError(f"{path} names no destination: give one [NAMESPACE=]URL a line")
        yield from ((f"line {number} of {path}", line.strip()) for number, line in entries)


def destinations_of(settings: NotifySettings) -> list[Destination]:
    """Raises UsageError for a bad entry. Nothing is sent."""
    found: dict[tuple[str | None, str, str], Destination] = {}
    uses: Counter[str] = Counter()
    for place, entry in _entries(settings):
        if not (match := _ENTRY.fullmatch(entry)):
            raise UsageError(
                f"{place} is not [NAMESPACE=]URL or NAME@NAMESPACE=URL, without quotes, where "
                "NAMESPACE is a name or a glob such as team-*"
            )
        if _SECOND_ENTRY.search(match["url"]):
            raise UsageError(f"{place} has several URLs: give each by itself")
        if _COMMENT.search(match["url"]):
            raise UsageError(f"{place} has a comment after its URL: put that on a line of its own")
        choice, glob, url = key = match["choice"], match["glob"] or "*", match["url"]
        if key not in found:
            name = NAME_PREFIX + match["scheme"].lower() + (f" for {glob}" if glob != "*" else "")
            name += f" as {choice}" if choice else ""
            uses[name] += 1
            name += f" #{uses[name]}" if uses[name] > 1 else ""
            found[key] = Destination(name, glob, url, place, choice)
    return list(found.values())
