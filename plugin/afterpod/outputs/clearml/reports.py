"""Gathers what a task's pod went through, and words it when the pod ends. It does no I/O."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from afterpod.history import messages
from afterpod.history.stores import Changes, Recent, Saved, Table
from afterpod.records import Container, End, Event, Exit, Record
from afterpod.runtime import times

WORKLOAD_PREFIX = "clearml/"
# An Event that comes after its pod's `end` would otherwise be remembered for ever.
MAX_PODS = 10_000
# With each cut to a few hundred characters, a report stays below the agent's 64 KiB for a message.
MAX_WARNINGS = 30


class Notes(msgspec.Struct, omit_defaults=True, gc=False):
    exits: dict[str, str] = {}  # by container, its latest
    warnings: dict[str, str] = {}  # by Event uid
    left_out: int = 0


class Report(NamedTuple):
    task: str
    text: str
    milliseconds: int


class Reports:
    """`take_changes` is to be committed with the cursor, and handed back as `saved`."""

    def __init__(self, saved: Saved) -> None:
        self._changes = Changes()
        self._notes = Table("clearml", Notes, self._changes, saved)
        self._order: Recent[None] = Recent(MAX_PODS)
        self._order.update(dict.fromkeys(self._notes.uids()))

    def take_changes(self) -> Mapping[str, bytes | None]:
        return self._changes.take()

    def observe(self, record: Record) -> Report | None:
        # The run, not the pod: in the agent's job mode some Warnings are about the Job.
        run = record.workload_uid or record.uid
        if not (run and record.workload and record.workload.startswith(WORKLOAD_PREFIX)):
            return None
        notes = self._notes.get(run) or Notes()
        if isinstance(record, End):
            self._notes.discard(run)
            self._order.pop(run, None)
            if record.cause == "succeeded":
                return None
            task = record.workload.removeprefix(WORKLOAD_PREFIX)
            return Report(task, _text(record, notes), times.from_text(record.time) // 1_000_000)
        if isinstance(record, Exit):
            notes.exits[record.container] = _exit_text(record)
        elif isinstance(record, Event) and record.type == "Warning":
            notes.warnings.pop(record.event_uid, None)
            notes.warnings[record.event_uid] = _warning_text(record)
            if len(notes.warnings) > MAX_WARNINGS:
                del notes.warnings[next(iter(notes.warnings))]
                notes.left_out += 1
        else:
            return None
        self._notes[run] = notes
        if oldest := self._order.add(run, None):
            self._notes.discard(oldest)
        return None


def _exit_text(run: Exit) -> str:
    if run.exit_code is None:
        return f"ended with no known exit code ({run.reason})"
    restarts = f", in its run {run.restart + 1}" if run.restart else ""
    return f"{run.reason or 'ended'}, {messages.exited(run)}{restarts}"


def _warning_text(event: Event) -> str:
    repeats = f" ({event.count} times)" if event.count > 1 else ""
    return f"Warning at {event.time[:19]}Z, {event.reason}{repeats}{messages.quoted(event.message)}"


def _status(container: Container, notes: Notes) -> str:
    ended = notes.exits.get(container.name)
    if container.state == "running":
        return "was running when last seen" + (f"; before that: {ended}" if ended else "")
    if not ended and container.exit_code is not None:
        return f"{container.reason}, exited with {container.exit_code}"
    waiting = f" ({container.reason})" if container.state == "waiting" and container.reason else ""
    return ended or f"was not seen to start{waiting}"


def _text(end: End, notes: Notes) -> str:
    node = f" on node {end.node}" if end.node else ""
    lines = [
        f"Pod {end.namespace}/{end.pod}{node} ended ({end.cause}): {end.message}",
        *(f"{messages.subject(each)}: {_status(each, notes)}" for each in end.containers),
        *([f"{notes.left_out} older Warnings are left out"] if notes.left_out else []),
        *notes.warnings.values(),
        f"For its log and all its Events: afterpod why {end.uid}",
    ]
    return "".join(f"[afterpod] {line}\n" for line in lines)
