"""Separates the objects from the logs in the output of `kubectl cluster-info dump`.

https://github.com/kubernetes/kubectl/blob/dee3483a3d6a64c07fdf746caf80af446dee99ac/pkg/cmd/clusterinfo/clusterinfo_dump.go
"""

import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from afterpod.sources.imports.bundle_layouts import BundleLogName, Stamps

START = re.compile(
    rb"==== START (logs for container ([a-z0-9-]{1,63}) of pod "
    rb"([a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?)/([a-z0-9.-]{1,253}) ====)\s*\Z"
)
# Older versions of kubectl end the stream with this.
_LAST_LINE = b"Cluster info dumped to "


class Section(NamedTuple):
    name: BundleLogName
    lines: list[bytes]
    is_whole: bool  # it has its END marker


def without_logs(blocks: Iterator[bytes], on_log: Callable[[], None]) -> Iterator[bytes]:
    """Blank out the logs in blocks of lines, so that the other lines keep their numbers."""
    end = b""  # the marker that ends the current log

    def blanked(line: bytes) -> bytes:
        nonlocal end
        if end:
            end = b"" if line.rstrip().endswith(end) else end
        elif start := START.match(line):
            end = b"==== END " + start[1]
            on_log()
        elif not line.startswith(_LAST_LINE):
            return line
        return b"\n"

    for block in blocks:
        has_markers = end or b"==== START " in block or _LAST_LINE in block
        yield b"".join(map(blanked, io.BytesIO(block))) if has_markers else block


def sections(lines: Iterator[bytes]) -> Iterator[Section]:
    """Read from each START up to its own END. Other markers are the container's own output."""
    for start in filter(None, map(START.match, lines)):
        container, namespace, pod = (part.decode() for part in start.groups()[1:])
        name = BundleLogName(namespace, pod, container, False, Stamps.NEVER)
        end, inside, is_whole = b"==== END " + start[1], [], False
        for line in lines:
            if is_whole := (trimmed := line.rstrip()).endswith(end):
                if trimmed != end:  # the log did not end with a newline
                    inside.append(trimmed.removesuffix(end) + b"\n")
                break
            inside.append(line)
        yield Section(name, inside, is_whole)
