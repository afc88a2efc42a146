"""What `kubectl afterpod` runs in a pod: `PROTOCOL verb WORDS...`, or `PROTOCOL query PATH`."""

import os
import sys
import threading
from urllib.parse import parse_qsl, urlsplit

from isal import igzip

from afterpod.cli import kubectl_arguments
from afterpod.cli.main import afterpod, exit_with
from afterpod.query.service import QueryService
from afterpod.remote.api_format import ALL_QUERIES, INVOKED_AS, Frame, check_protocol, status_of
from afterpod.runtime.errors import AfterpodError


def _answer(path: str) -> None:
    """Write the frames that `afterpod serve` would, but gzipped, since `kubectl exec` does not."""
    url = urlsplit(path)
    query, parameters = ALL_QUERIES[url.path.split("/")[-2]], dict(parse_qsl(url.query))
    os.environ["AFTERPOD_INVOKED_AS"] = parameters[INVOKED_AS]
    with igzip.IGzipFile(fileobj=sys.stdout.buffer, mode="wb", compresslevel=1) as output:

        def send(frame: Frame) -> None:
            output.write(frame.line())
            output.flush()

        roots = kubectl_arguments.parse(["ls"]).values["archive"]  # as any verb finds them here
        service = QueryService(roots, specs=True, warn=lambda text: send(Frame(warning=text)))
        try:
            for frame in query.frames(service, query.arguments(parameters)):
                send(frame)
            send(Frame(end=True))
        except AfterpodError as error:
            send(Frame(error=status_of(error)))


def _exit_on_disconnect() -> None:
    """Exit when stdin closes. Kubernetes leaves a command running after kubectl has gone.

    https://github.com/kubernetes/kubernetes/issues/89031
    """
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(1)


def main(protocol: str, mode: str, *words: str) -> None:
    if not sys.stdin.isatty():
        threading.Thread(target=_exit_on_disconnect, daemon=True).start()
    try:
        check_protocol(protocol)
        if mode == "verb":
            afterpod(words, prog_name="kubectl afterpod")
        _answer(*words)
    except (AfterpodError, OSError) as error:
        exit_with(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
