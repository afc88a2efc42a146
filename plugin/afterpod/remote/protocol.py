"""The kubectl plugin's requests to a pod (JSON in an argument), and the responses (MessagePack).

The plugin and the pod may be of different releases. Class names are the tags on the wire, so do
not rename the classes or their fields.
"""

from collections.abc import Iterator
from typing import IO

import msgspec

from afterpod.archive.layout import Family
from afterpod.runtime.errors import AfterpodError

_LENGTH_BYTES = 4
# Far above a block and its longest line: a longer message is some other program's output.
LONGEST_MESSAGE_BYTES = 256 << 20


class RunVerb(msgspec.Struct, tag=True):
    """Run a verb. The response is the verb's own output."""

    words: list[str]


class SendHistory(msgspec.Struct, tag=True, omit_defaults=True):
    """For the archiver: the records that this command would read, and which pods' logs it needs."""

    words: list[str]
    follow: bool
    only_failed: bool = False  # no other pod's log is needed


class SendPods(msgspec.Struct, tag=True, omit_defaults=True):
    """For a node reader: what it has of these pods."""

    archive: str
    pods: list["Wanted"]
    follow: bool
    only_ends: bool = False  # of their logs: enough for a diagnosis


class SendEvents(msgspec.Struct, tag=True):
    """For any pod: all records but log lines, from this time on."""

    archive: str
    since: str


Request = RunVerb | SendHistory | SendPods | SendEvents


class Wanted(msgspec.Struct, frozen=True, array_like=True):
    node: str
    namespace: str
    name: str
    uid: str


class Fetch(msgspec.Struct, tag=True):
    pods: list[Wanted]


class Lines(msgspec.Struct, tag=True):
    folder: str
    family: Family
    deflated: bytes


class CaughtUp(msgspec.Struct, tag=True):
    """All existing records have been sent. A response without this was cut off."""


Message = Fetch | Lines | CaughtUp
_decode = msgspec.msgpack.Decoder(Message).decode


def write(stream: IO[bytes], message: Message) -> None:
    data = msgspec.msgpack.encode(message)
    stream.write(len(data).to_bytes(_LENGTH_BYTES) + data)
    stream.flush()


def read(stream: IO[bytes]) -> Iterator[Message]:
    """Yield messages until the stream ends, even in the middle of one."""
    while len(header := stream.read(_LENGTH_BYTES)) == _LENGTH_BYTES:
        try:
            if (length := int.from_bytes(header)) > LONGEST_MESSAGE_BYTES:
                raise ValueError
            if len(data := stream.read(length)) < length:
                return
            yield _decode(data)
        except ValueError:
            raise AfterpodError(
                "the response cannot be read: use the same version of afterpod as the cluster"
            ) from None
