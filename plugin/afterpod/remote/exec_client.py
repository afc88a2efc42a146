"""The client side of `kubectl exec`: runs a verb in a pod, or asks it a query."""

import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO

from afterpod.remote.api_connections import ApiConnection
from afterpod.remote.api_format import PROTOCOL, SAME_RELEASE, UnavailableError
from afterpod.remote.release import TEAM_ACCESS_HINT, Release, ReleasePod
from afterpod.runtime.errors import AfterpodError, UsageError

_MODULE = "afterpod.cli.in_pod"
_COLOUR_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR")
# Each of these makes a purge remove less, so it must not be lost on the way to the pod.
_PURGE_VARIABLES = tuple(
    f"AFTERPOD_{name}" for name in ("NAMESPACE", "SELECTOR", "UNTIL", "CLUSTER", "DRY_RUN")
)
# The exit code is passed on, so kubectl's message about it is removed.
_EXIT_NOTICE = re.compile(r"command terminated with exit code \d+\s*")


@dataclass(frozen=True)
class ExecClient:
    release: Release
    invoked_as: str

    @contextlib.contextmanager
    def start(
        self,
        pod: ReleasePod,
        words: list[str],
        variables: Mapping[str, str],
        stdout: int | None,
        stderr: int,
        tty: bool = False,
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Start kubectl, and terminate it on leaving the context."""
        settings = [f"{name}={value}" for name, value in variables.items()]
        remote = ["env", *settings, "python", "-m", _MODULE, PROTOCOL, *words]
        command = self.release.exec_in(pod, remote, "--stdin", *["--tty"] * tty)
        # Nothing is ever written to its stdin, which only lets the pod detect a disconnect.
        stdin = None if tty else subprocess.PIPE
        with subprocess.Popen(command, 0, stdin=stdin, stdout=stdout, stderr=stderr) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, pod: ReleasePod, words: list[str]) -> int:
        """Run a verb in the pod with its output here, and return its exit code."""
        tty = all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))
        names = (*_COLOUR_VARIABLES, *(_PURGE_VARIABLES if words[0] == "purge" else ()))
        variables = {name: os.environ[name] for name in names if name in os.environ}
        # A terminal's size reaches the pod only after the command has started.
        variables |= {"COLUMNS": str(shutil.get_terminal_size().columns)} if tty else {}
        sys.stdout.flush()
        with self.start(pod, ["verb", *words], variables, None, subprocess.PIPE, tty) as process:
            assert process.stderr
            for line in process.stderr:
                print(_with_hints(line, pod), end="", file=sys.stderr, flush=True)
            # kubectl gets SIGPIPE when its reader closes early, as `head` does.
            code = process.wait()
        return 0 if code == -signal.SIGPIPE else 128 - code if code < 0 else code


class ExecConnection(ApiConnection):
    """Asks one pod, or the one that has replaced it."""

    def __init__(self, client: ExecClient, pod: ReleasePod) -> None:
        self.invoked_as = client.invoked_as
        self._client, self._pod = client, pod
        self._variables = {} if pod.is_archiver else {"AFTERPOD_ARCHIVE": pod.archive}
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def close(self) -> None:
        """End the present answer, from another thread, and refuse any further query."""
        self._is_closed = True
        if self._process:
            self._process.terminate()

    def lines(self, path: str) -> Iterator[bytes]:
        if self._process and not self._is_closed:
            self._pod = self._client.release.successor(self._pod)
        with tempfile.TemporaryFile() as stderr:
            pipes = subprocess.PIPE, stderr.fileno()
            with self._client.start(self._pod, ["query", path], self._variables, *pipes) as process:
                self._process = process
                if not self._is_closed:
                    assert process.stdout
                    yield from inflated_lines(process.stdout)
                    process.wait()
            stderr.seek(0)
            said = _with_hints(stderr.read(), self._pod).strip()
        text = f"{self._pod.name}: {said or 'the connection ended'}"
        if self._is_closed or process.returncode == 2 or SAME_RELEASE in text:
            raise UsageError(text)
        if process.returncode:
            raise (AfterpodError if TEAM_ACCESS_HINT in text else UnavailableError)(text)


def inflated_lines(pipe: IO[bytes]) -> Iterator[bytes]:
    """Yield each line as it arrives. GzipFile can wait for more input while it still has some."""
    inflater, rest = zlib.decompressobj(16 + zlib.MAX_WBITS), b""
    try:
        while data := pipe.read(1 << 16):
            lines, newline, rest = (rest + inflater.decompress(data)).rpartition(b"\n")
            yield from io.BytesIO(lines + newline)
    except zlib.error as error:
        raise AfterpodError(f"cannot read the pod's answer: {error}") from None


def _with_hints(stderr: bytes, pod: ReleasePod) -> str:
    text = _EXIT_NOTICE.sub("", stderr.decode(errors="replace"))
    if f"No module named {_MODULE}" in text:
        return f"{text}afterpod: the cluster has an older afterpod: {SAME_RELEASE}\n"
    if 'resource "pods/exec"' not in text:
        return text
    needed = "the verb `create` on the resource `pods/exec`"
    where = f"in namespace {pod.metadata.namespace}"
    return f"{text}afterpod: reading the archive needs {needed} {where}. {TEAM_ACCESS_HINT}\n"
