"""What all outputs share: the cursor, retries with backoff, and health.

An output reads the archive, not the sources, so a destination that is down delays only itself.
The cursor moves after a message is sent, so a crash can repeat a message but cannot skip one.
If retention deletes a file before an output has sent it, it writes an `unsent` gap record.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Generic, TypeVar

from afterpod.archive.layout import Family, Stream
from afterpod.archive.output_cursor import OutputReader, Portion
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.writer import Writer
from afterpod.runtime import times
from afterpod.runtime.tasks import Backoff, retry

Message = TypeVar("Message")

# A receiver that cannot write one namespace leaves its chunks unanswered. After this long the other
# namespaces go on, and that one waits by itself.
STALLED_SECONDS = 1
# The limits on what waits in that way. A receiver that is down stalls every namespace.
MAX_STALLED_BYTES, MAX_STALLED_FOLDERS = 8 << 20, 32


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
    # Whether several namespaces' records may be in flight at once. They then share the commits of
    # both ends, and none waits for another. `messages` must keep no state.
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

    def unsent_since(self) -> str | None:
        """Return a time from which on the history must be sent after all."""
        return None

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

    def cursor_delay(self, portion: Portion) -> float:
        """Return how long the cursor after a sent portion may wait for some other commit."""
        return 0

    def must_follow(self, portion: Portion) -> Stream | None:
        """Return a stream whose backlog must be sent before this portion, if there is one."""
        return None

    def close(self) -> None:
        """Close any connection."""


async def run_output(
    output: Output[Message], committer: Committer, clock_lead: Callable[[], float] = lambda: 0
) -> None:
    """Send the archive's records to the output until cancelled.

    `clock_lead` gives the seconds by which our clock is ahead of the cluster's, which dates them.
    """
    reader = OutputReader(committer, output.name, output.families, output.wants_folder)
    output.start(committer.writer)
    if output.skips_history:
        reader.skip_history(output.unsent_since())
        output.is_news = lambda moment: reader.is_news(times.shifted(moment, clock_lead()))

    stalled: dict[asyncio.Task[None], Portion] = {}

    async def send(message: Message) -> None:
        backoff = Backoff(*output.retry_seconds)
        await retry(output.name, partial(output.send, message), DeliveryError, backoff)

    async def deliver(portion: Portion) -> None:
        if stream := output.must_follow(portion):
            async for earlier in reader.backlog(stream):
                await deliver(earlier)
        for message, unread in output.messages(portion):
            await send(message)
            if output.commits_each_message:
                await asyncio.shield(reader.advance(portion, output.take_changes(), unread))
        await committer.room(essential=True)
        reader.advance(portion, output.take_changes(), delay=output.cursor_delay(portion))

    async def deliver_together(portions: list[Portion]) -> None:
        """Deliver each in a task. A folder is not read again until its task has ended."""
        tasks = {asyncio.create_task(deliver(portion)): portion for portion in portions}
        stalled.update(tasks)
        _, slow = await asyncio.wait(tasks, timeout=STALLED_SECONDS)
        for task in slow:
            folder = tasks[task].stream.folder
            reader.pause(folder)
            task.add_done_callback(partial(resume, folder))
        while True:
            for task in [task for task in stalled if task.done()]:
                del stalled[task]
                task.result()
            size = sum(len(portion.data) for portion in stalled.values())
            if size < MAX_STALLED_BYTES and len(stalled) < MAX_STALLED_FOLDERS:
                return
            await asyncio.wait(stalled, return_when=asyncio.FIRST_COMPLETED)

    def resume(folder: str, _: object) -> None:
        reader.resume(folder)

    try:
        while True:
            for message in output.timed_messages():
                await send(message)
                await asyncio.shield(committer.submit_records([], output.take_changes()))
            portions = await reader.next_several(output.seconds_to_timer(), output.sends_together)
            if portions:
                await (deliver_together(portions) if output.sends_together else deliver(*portions))
    finally:
        for task in stalled:
            task.cancel()
        output.close()
