"""The server side of `kubectl exec`: runs in a pod, and answers one request on stdout."""

import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec

from afterpod.query.model import Chunk, PodRef, Scope
from afterpod.query.service import QueryService
from afterpod.remote import protocol
from afterpod.remote.protocol import CaughtUp, Fetch, Lines, Message, Wanted
from afterpod.runtime.errors import AfterpodError

_Exported = Chunk | list[PodRef] | None


@dataclass(frozen=True)
class ExecServer:
    """The command line supplies the fields. `parse_verb` returns values by parameter name."""

    run_verb: Callable[[list[str]], object]
    parse_verb: Callable[[list[str]], Mapping[str, Any]]
    open_service: Callable[[Iterable[Path]], QueryService]

    def serve(self, request_json: str) -> None:
        request = msgspec.json.decode(request_json, type=protocol.Request)
        if not sys.stdin.isatty():
            threading.Thread(target=_exit_on_disconnect, daemon=True).start()
        if isinstance(request, protocol.RunVerb):
            self.run_verb(request.words)
            return
        try:
            for item in self._export(request):
                protocol.write(sys.stdout.buffer, _message(item))
        except (AfterpodError, OSError) as error:
            sys.exit(str(error))

    def _export(
        self, request: protocol.SendHistory | protocol.SendPods | protocol.SendEvents
    ) -> Iterator[_Exported]:
        if isinstance(request, protocol.SendHistory):
            values = self.parse_verb(request.words)
            given = {field.name: values[field.name] for field in fields(Scope)}
            scope = Scope(**{name: value for name, value in given.items() if value is not None})
            service = self.open_service(values["archive"])
            return service.export_history(
                values["target"], scope, request.follow, request.only_failed
            )
        service = self.open_service([Path(request.archive)])
        if isinstance(request, protocol.SendEvents):
            return service.export_events(request.since)
        pods = [PodRef(pod.node, pod.namespace, pod.name, pod.uid) for pod in request.pods]
        if request.only_ends:
            return service.export_ends(pods)
        return service.export_pods(pods, request.follow)


def _message(item: _Exported) -> Message:
    if isinstance(item, Chunk):
        return Lines(item.folder, item.family, zlib.compress(item.data, level=1))
    return CaughtUp() if item is None else Fetch([Wanted(*pod) for pod in item])


def _exit_on_disconnect() -> None:
    """Exit when stdin closes. Kubernetes leaves a command running after kubectl has gone.

    https://github.com/kubernetes/kubernetes/issues/89031
    """
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(1)
