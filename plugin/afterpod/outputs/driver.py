"""What all outputs share: the cursor, retries with backoff, and health.

An output reads the archive, not the sources, so a destination that is down delays only itself.
The cursor moves after a message is sent, so a crash can repeat a message but cannot skip one.
If retention deletes a file before an output has sent it, it writes an `unsent` gap record.
"""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Generic, TypeVar

from afterpod.archive.layout import Family, Stream
from afterpod.archive.output_cursor import OutputReader, Portion
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.writer import Writer
from afterpod.runtime import metrics
from afterpod.runtime.tasks import Backoff, retry

Message = TypeVar("Message")

# A receiver that cannot write one namespace leaves its chunks unanswered. After a failure that took
# this long, the other namespaces go first for a while.
STALLED_SECONDS = 20
POSTPONE_SECONDS = 240


class _PostponedError(Exception):
    """The portion's namespace was postponed, and the portion will be read again."""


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
    # Whether `messages` keeps no state, so that a portion can be dropped and read again later.
    can_postpone = False
    # Whether several namespaces' lines may be in flight at once, to share the commits of both ends.
    # It needs `can_postpone`.
    sends_together = False
    # A new output otherwise starts at the oldest record.
    skips_history = False
    is_news: Callable[[str], bool]  # whether a time is after that history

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
        reader.skip_history()
        output.is_news = reader.is_news
    output.start(committer.writer)

    async def send(message: Message, folder: str | None = None) -> None:
        backoff = Backoff(*output.retry_seconds)
        await retry(output.name, partial(attempt, message, folder), DeliveryError, backoff)

    async def attempt(message: Message, folder: str | None) -> None:
        started = time.monotonic()
        try:
            await output.send(message)
        except DeliveryError as error:
            has_stalled = time.monotonic() - started >= STALLED_SECONDS
            if has_stalled and folder and postpone(folder, str(error)):
                raise _PostponedError from None
            raise

    def postpone(folder: str, why: str) -> bool:
        if is_postponed := reader.postpone(folder, POSTPONE_SECONDS):
            metrics.warn(output.name, f"namespace {folder} is tried again later: {why}")
        return is_postponed

    async def deliver(portion: Portion) -> None:
        for message, unread in output.messages(portion):
            await send(message, portion.stream.folder if output.can_postpone else None)
            if output.commits_each_message:
                await asyncio.shield(reader.advance(portion, output.take_changes(), unread))
        await committer.room(essential=True)
        reader.advance(portion, output.take_changes())

    async def try_once(portion: Portion) -> bool:
        with contextlib.suppress(DeliveryError):  # `deliver` meets it again, and reports it
            for message, _ in output.messages(portion):
                await output.send(message)
            metrics.working(output.name)
            await committer.room(essential=True)
            reader.advance(portion)
            return True
        return False

    async def deliver_together(portions: list[Portion]) -> None:
        started = time.monotonic()
        were_sent = await asyncio.gather(*map(try_once, portions))
        has_stalled = any(were_sent) and time.monotonic() - started >= STALLED_SECONDS
        for portion in (each for each, sent in zip(portions, were_sent, strict=True) if not sent):
            if not (has_stalled and postpone(portion.stream.folder, "it was not acknowledged")):
                await deliver(portion)

    try:
        while True:
            for message in output.timed_messages():
                await send(message)
                await asyncio.shield(committer.submit_records([], output.take_changes()))
            portions = await reader.next_several(output.seconds_to_timer(), output.sends_together)
            if not portions:
                continue
            portion = portions[0]
            with contextlib.suppress(_PostponedError):
                if len(portions) > 1:
                    await deliver_together(portions)
                    continue
                if stream := output.must_follow(portion):
                    async for earlier in reader.backlog(stream):
                        await deliver(earlier)
                await deliver(portion)
    finally:
        output.close()
