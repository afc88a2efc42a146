"""What a running `afterpod run` with the same settings says about itself."""

import http.client
from collections.abc import Iterator

from afterpod.archive import disk
from afterpod.doctor.findings import Finding, failure, ok, skipped
from afterpod.pipeline import RunSettings

ANSWER_SECONDS = 10
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def process(settings: RunSettings) -> Iterator[Finding]:
    name, address = settings.writer.writer, settings.health.metrics
    if not disk.is_running(settings.writer.archive, name):
        yield skipped(f"no `afterpod run` is writing this archive as {name}")
        return
    if not address:
        yield ok(f"the writer {name} is running; with --metrics it could tell of its troubles")
        return
    host = _LOOPBACK_OF.get(address.host, address.host)
    connection = http.client.HTTPConnection(host, address.port, timeout=ANSWER_SECONDS)
    try:
        connection.request("GET", "/healthz")
        report = connection.getresponse().read().decode(errors="replace").splitlines()
    except (OSError, http.client.HTTPException) as error:
        mend = "give doctor the same --metrics as `run`; if it has that, restart `run`"
        yield failure(f"the writer {name} does not answer on {address}: {error}", mend)
        return
    finally:
        connection.close()
    if report == ["ok"]:
        yield ok(f"the writer {name} is running, and all its parts work")
        return
    for problem in report:
        mend = "remove that cause, and it recovers by itself"
        if problem.startswith("cannot send to"):
            mend = (
                "check that the receiver runs with the same shared key and TLS, that its name "
                "resolves, and that no firewall or NetworkPolicy is in the way"
            )
        yield failure(problem, mend)
