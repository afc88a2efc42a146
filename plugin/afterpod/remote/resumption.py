"""Continues an endless answer, such as that of `wait` or `logs -f`, when its connection drops."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from afterpod.query.model import ForbiddenError, WaitUpdate
from afterpod.records import CLUSTER, Event
from afterpod.remote.api_format import UnauthorizedError, UnavailableError
from afterpod.runtime import times
from afterpod.runtime.errors import AfterpodError, UsageError

# Long enough for an upgrade that moves the archiver and its volume to another node.
RECONNECT_SECONDS = 900
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.2, 5.0


class Resumption:
    """`ask` opens a new answer to a call, and gives its items."""

    def __init__(
        self,
        arguments: dict[str, Any],
        ask: Callable[[dict[str, Any]], Iterator[Any]],
        warn: Callable[[str], None],
    ) -> None:
        self._arguments, self._ask, self._warn = dict(arguments), ask, warn
        timeout = getattr(arguments.get("options"), "timeout", None)
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._reported: set[tuple[str, int]] = set()

    def items(self, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            try:
                yield from self._new(items)
                return
            except UnavailableError as error:
                items = self.reconnect(error)

    def _new(self, items: Iterator[Any]) -> Iterator[Any]:
        """Hold back items until a cursor covers them, and leave out the Events that were given."""
        held = []
        for item in items:
            if isinstance(item, WaitUpdate):
                item.events = [
                    e for e in item.events if (e.event_uid, e.count) not in self._reported
                ]
                self._stay_with(item.events)
                self._reported.update((event.event_uid, event.count) for event in item.events)
            held.append(item)
            if cursor := getattr(item, "cursor", ""):
                self._arguments["resume"] = cursor
            if cursor is not None:
                yield from held
                held = []

    def _stay_with(self, events: list[Event]) -> None:
        """A run with the same name in another namespace must not replace the one being watched."""
        for event in events:
            if event.namespace != CLUSTER:
                scope = replace(self._arguments["scope"], namespace=(event.namespace,))
                self._arguments["scope"] = scope

    def reconnect(self, cause: UnavailableError) -> Iterator[Any]:
        self._warn(f"{str(cause).rstrip('.')}; reconnecting")
        began, pause = time.monotonic(), FIRST_PAUSE_SECONDS
        end = began + RECONNECT_SECONDS if self._deadline is None else self._deadline
        while True:
            time.sleep(max(min(pause, end - time.monotonic()), 0))
            if self._deadline is not None:
                left = max(self._deadline - time.monotonic(), 0.0)
                self._arguments["options"] = replace(self._arguments["options"], timeout=left)
            try:
                return self._ask(self._arguments)
            except (UsageError, UnauthorizedError, ForbiddenError):
                raise
            except AfterpodError as error:  # an API that is being upgraded can even be unknown
                if time.monotonic() >= end:
                    waited = times.duration_text(time.monotonic() - began)
                    raise UnavailableError(f"could not reconnect in {waited}: {error}") from None
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)
