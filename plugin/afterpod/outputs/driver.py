"""What all outputs share: the cursor, retries with backoff, and health.

An output reads the archive, not the sources, so a destination that is down delays only itself.
The cursor moves after a message is sent, so a crash can repeat a message but cannot skip one.
If retention deletes a file before an output has sent it, it writes an `unsent` gap record.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Generic, TypeVar

from afterpod.archive.layout import Family, Stream
from afterpod.archive.output_cursor import OutputReader, Portion
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.writer import Writer
from afterpod.runtime.tasks import Backoff, retry

Message = TypeVar("Message")


class DeliveryError(Exception):
    """A temporary failure to send. Its text is shown in the log and in /healthz."""


class Output(ABC, Generic[Message]):
    """One destination. Its constructor checks the settings, and must not connect yet."""

    # Labels its health, and is part of its cursors' keys: under a new name it starts over.
    name: str
    families: tuple[Family, ...] = ("events",)
    retry_seconds: tuple[float, float] = (0.2, 5)  # the first delay and the longest
    # For a destination that cannot detect duplicates. Each message then costs a commit.
    commits_each_message = False
    # A new output otherwise starts at the oldest record.
    skips_history = False
    since = ""  # when it was first started, if it skips history

    @abstractmethod
    def start(self, writer: Writer) -> None:
        """Load what the output needs from the writer, such as its saved state."""

    @abstractmethod
    def messages(self, portion: Portion) -> Iterator[tuple[Message, int]]:
        """Yield each message to send, with the number of the portion's bytes that follow it."""

    @abstractmethod
    async def send(self, message: Message) -> None:
        """Send one message, or raise DeliveryError to be called with it again."""

    def wants_folder(self, folder: str) -> bool:
        return True

    def seconds_to_timer(self) -> float | None:
        """Return how soon `timed_messages` has something, if the output holds anything back."""
        return None

    def timed_messages(self) -> Iterator[Message]:
        """Yield the messages whose time has come. `take_changes` is committed after each."""
        return iter(())

    def take_changes(self) -> Mapping[str, bytes | None]:
        """Return the changes to the output's own state, which are committed with the cursor."""
        return {}

    def must_follow(self, portion: Portion) -> Stream | None:
        """Return a stream whose backlog must be sent before this portion, if there is one."""
        return None

    def close(self) -> None:
        """Close any connection."""


async def run_output(output: Output[Message], committer: Committer) -> None:
    """Send the archive's records to the output until cancelled."""
    reader = OutputReader(committer, output.name, output.families, output.wants_folder)
    if output.skips_history:
        output.since = reader.skip_history()
    output.start(committer.writer)

    async def send(message: Message) -> None:
        backoff = Backoff(*output.retry_seconds)
        await retry(output.name, partial(output.send, message), DeliveryError, backoff)

    async def deliver(portion: Portion) -> None:
        for message, unread in output.messages(portion):
            await send(message)
            if output.commits_each_message:
                await asyncio.shield(reader.advance(portion, output.take_changes(), unread))
        await committer.room(essential=True)
        reader.advance(portion, output.take_changes())

    try:
        while True:
            for message in output.timed_messages():
                await send(message)
                await asyncio.shield(committer.submit_records([], output.take_changes()))
            if not (portion := await reader.next(output.seconds_to_timer())):
                continue
            if stream := output.must_follow(portion):
                async for earlier in reader.backlog(stream):
                    await deliver(earlier)
            await deliver(portion)
    finally:
        output.close()
