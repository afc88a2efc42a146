"""Checks the /healthz report of a running `afterpod run` with the same settings."""

import http.client
from collections.abc import Iterator

from afterpod.archive import disk
from afterpod.doctor.findings import Finding, failure, ok, skipped
from afterpod.outputs.emit import EmitOutput
from afterpod.pipeline import RunSettings
from afterpod.runtime import health

TIMEOUT_SECONDS = 10
_FIX_SENDING = (
    "check that the receiver runs with the same shared key and TLS, that its name resolves, and "
    "that no firewall or NetworkPolicy blocks it"
)
_FIX_OTHER = "remove the cause, and the writer recovers by itself"


def check_process(settings: RunSettings) -> Iterator[Finding]:
    name, address = settings.writer.writer, settings.health.metrics
    if not disk.is_running(settings.writer.archive, name):
        yield skipped(f"no `afterpod run` is writing this archive as {name}")
        return
    if not address:
        yield ok(f"the writer {name} is running; give it --metrics to check its health too")
        return
    try:
        problems = health.fetch_problems(address, TIMEOUT_SECONDS)
    except (OSError, ValueError, http.client.HTTPException) as error:
        fix = "give doctor the same --metrics as `run`; if it has that, restart `run`"
        yield failure(f"the writer {name} does not answer on {address}: {error}", fix)
        return
    if not problems:
        yield ok(f"the writer {name} is running, and all its parts work")
    for part, message in problems.items():
        yield failure(message, _FIX_SENDING if part == EmitOutput.name else _FIX_OTHER)
