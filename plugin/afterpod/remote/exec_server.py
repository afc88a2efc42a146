"""The plugin's other end, which `kubectl exec` runs in a pod with one request as its argument."""

import dataclasses
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from afterpod.cli import main as afterpod
from afterpod.cli.query_flags import open_service
from afterpod.query.model import Chunk, PodRef, Scope
from afterpod.remote import arguments, protocol
from afterpod.remote.protocol import CaughtUp, Fetch, Lines, Message, Wanted
from afterpod.runtime.errors import AfterpodError


def _history(request: protocol.SendHistory) -> Iterator[Chunk | list[PodRef] | None]:
    values = arguments.parse(request.words).values
    given = {field.name: values[field.name] for field in dataclasses.fields(Scope)}
    scope = Scope(**{name: value for name, value in given.items() if value is not None})
    return open_service(values["archive"]).export_history(values["target"], scope, request.follow)


def _exported(request: protocol.Request) -> Iterator[Chunk | list[PodRef] | None]:
    match request:
        case protocol.SendHistory():
            yield from _history(request)
        case protocol.SendPods():
            pods = [PodRef(pod.node, pod.namespace, pod.name, pod.uid) for pod in request.pods]
            yield from open_service([Path(request.archive)]).export_pods(pods, request.follow)
        case protocol.SendEvents():
            yield from open_service([Path(request.archive)]).export_events(request.since)


def _message(item: Chunk | list[PodRef] | None) -> Message:
    if isinstance(item, Chunk):
        return Lines(item.folder, item.family, zlib.compress(item.data, level=1))
    return CaughtUp() if item is None else Fetch([Wanted(*pod) for pod in item])


def _exit_when_the_user_has_gone() -> None:
    """Kubernetes leaves a command running when its connection ends, and only closes its stdin."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(1)


def main() -> None:
    request = msgspec.json.decode(sys.argv[1], type=protocol.Request)
    if not sys.stdin.isatty():
        threading.Thread(target=_exit_when_the_user_has_gone, daemon=True).start()
    if isinstance(request, protocol.RunVerb):
        afterpod.afterpod(request.words, prog_name="kubectl afterpod")
    try:
        for item in _exported(request):
            protocol.write(sys.stdout.buffer, _message(item))
    except (AfterpodError, OSError) as error:
        sys.exit(str(error))
