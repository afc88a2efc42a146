"""Sends a request to a pod, and passes on what comes back."""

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
from afterpod.remote.release import Pod, Release

_SERVER = ("python", "-m", "afterpod.cli.remote.serving")
_ABOUT_COLOUR = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR")
# The exit code is passed on, so kubectl's remark on it is noise.
_EXIT_REMARK = re.compile(rb"command terminated with exit code \d+\s*")


@dataclass(frozen=True)
class Caller:
    release: Release
    variables: Mapping[str, str]

    @contextlib.contextmanager
    def started(
        self,
        pod: Pod,
        request: protocol.Request,
        stdout: int | None,
        stderr: int,
        tty: bool = False,
    ) -> Iterator["subprocess.Popen[bytes]"]:
        variables = {name: os.environ[name] for name in _ABOUT_COLOUR if name in os.environ}
        # A terminal's size reaches the pod only after the command has started.
        variables |= {"COLUMNS": str(shutil.get_terminal_size().columns)} if tty else {}
        settings = [f"{name}={value}" for name, value in (variables | {**self.variables}).items()]
        remote = ["env", *settings, *_SERVER, msgspec.json.encode(request).decode()]
        command = self.release.exec_in(pod, remote, "--stdin", *["--tty"] * tty)
        # Nothing is ever written to its stdin, which only tells the pod when we have gone.
        stdin = None if tty else subprocess.PIPE
        with subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, pod: Pod, words: list[str]) -> int:
        """Runs a verb there as if it were here, and gives its exit code."""
        tty = all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))
        sys.stdout.flush()
        with self.started(pod, protocol.RunVerb(words), None, subprocess.PIPE, tty) as process:
            assert process.stderr
            for line in process.stderr:
                sys.stderr.buffer.write(without_remark(line) + advice_on(line, pod).encode())
                sys.stderr.buffer.flush()
            # A signal ends kubectl when what reads its output has had enough, as `head` does.
            code = process.wait()
        return 0 if code == -signal.SIGPIPE else 128 - code if code < 0 else code


def without_remark(said: bytes) -> bytes:
    return _EXIT_REMARK.sub(b"", said)


def advice_on(said: bytes, pod: Pod) -> str:
    if b'resource "pods/exec"' not in said:
        return ""
    needed = "the verb `create` on the resource `pods/exec`"
    return f"afterpod: reading the archive takes {needed} in namespace {pod.metadata.namespace}\n"
