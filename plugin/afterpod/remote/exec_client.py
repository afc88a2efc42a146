"""The client side of `kubectl exec`: sends a request to a pod, and relays the response."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from afterpod.remote import protocol
from afterpod.remote.release import TEAM_ACCESS_HINT, Pod, Release

# Every release has this module, so that the plugin and the pod may be of different releases.
_SERVER = ("python", "-m", "afterpod.cli.remote.serving")
_COLOUR_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR")
# The exit code is passed on, so kubectl's message about it is removed.
_EXIT_NOTICE = re.compile(rb"command terminated with exit code \d+\s*")


@dataclass(frozen=True)
class ExecClient:
    release: Release
    variables: Mapping[str, str]

    @contextlib.contextmanager
    def start(
        self,
        pod: Pod,
        request: protocol.Request,
        stdout: int | None,
        stderr: int,
        tty: bool = False,
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Start kubectl with the request, and terminate it on leaving the context."""
        variables = {name: os.environ[name] for name in _COLOUR_VARIABLES if name in os.environ}
        # A terminal's size reaches the pod only after the command has started.
        variables |= {"COLUMNS": str(shutil.get_terminal_size().columns)} if tty else {}
        settings = [f"{name}={value}" for name, value in (variables | {**self.variables}).items()]
        remote = ["env", *settings, *_SERVER, msgspec.json.encode(request).decode()]
        command = self.release.exec_in(pod, remote, "--stdin", *["--tty"] * tty)
        # Nothing is ever written to its stdin, which only lets the pod detect a disconnect.
        stdin = None if tty else subprocess.PIPE
        with subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, pod: Pod, words: list[str]) -> int:
        """Run a verb in the pod with its output here, and return its exit code."""
        tty = all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))
        sys.stdout.flush()
        with self.start(pod, protocol.RunVerb(words), None, subprocess.PIPE, tty) as process:
            assert process.stderr
            for line in process.stderr:
                sys.stderr.buffer.write(
                    without_exit_notice(line) + permission_hint(line, pod).encode()
                )
                sys.stderr.buffer.flush()
            # kubectl gets SIGPIPE when its reader closes early, as `head` does.
            code = process.wait()
        return 0 if code == -signal.SIGPIPE else 128 - code if code < 0 else code


def without_exit_notice(stderr: bytes) -> bytes:
    return _EXIT_NOTICE.sub(b"", stderr)


def permission_hint(stderr: bytes, pod: Pod) -> str:
    if b'resource "pods/exec"' not in stderr:
        return ""
    needed = "the verb `create` on the resource `pods/exec`"
    where = f"in namespace {pod.metadata.namespace}"
    return f"afterpod: reading the archive needs {needed} {where}. {TEAM_ACCESS_HINT}\n"
