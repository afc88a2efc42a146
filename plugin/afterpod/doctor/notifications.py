"""Checks the destinations of `--notify`, and on request sends each a test message."""

from collections.abc import Iterator

from afterpod.doctor.findings import Finding, failure, ok, skipped
from afterpod.outputs.notify.destinations import NotifySettings, destinations_of
from afterpod.outputs.notify.notices import trial_notice
from afterpod.runtime.errors import UsageError

_FIX_SENDING = "check the URL's host and token, and that no firewall or NetworkPolicy blocks it"


def check_destinations(settings: NotifySettings, send: bool) -> Iterator[Finding]:
    try:
        destinations = destinations_of(settings)
    except UsageError as error:
        yield failure(str(error), "correct it, or `run` will not start")
        return
    if not destinations:
        yield skipped("neither --notify nor --notify-file is set")
    for destination in destinations:
        if failed := send and destination.send(trial_notice(), set()):
            yield failure(destination.describe(failed), _FIX_SENDING)
        else:
            done = "sent a test message" if send else "its URL is valid; --notify-test tries it"
            yield ok(f"{destination.name}: {done}")
