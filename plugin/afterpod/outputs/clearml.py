"""The `--clearml` output: appends a failed pod's ending to its ClearML task's log."""

import asyncio
import base64
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import msgspec
import urllib3
from prometheus_client import Counter

from afterpod import __version__
from afterpod.archive.output_cursor import Portion
from afterpod.archive.write.writer import Writer
from afterpod.history import messages
from afterpod.history.results import LATE_LINES_SECONDS
from afterpod.history.stores import Changes, Recent, Saved, Table
from afterpod.history.systems.clearml import WORKLOAD_PREFIX
from afterpod.outputs.driver import DeliveryError, Output
from afterpod.query.model import PodEnding
from afterpod.query.service import QueryService
from afterpod.records import Container, Diagnosis, End, Event, Exit, Record, decode_line
from afterpod.runtime import metrics, times
from afterpod.runtime.credentials import mask_record
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import setting
from afterpod.runtime.tasks import in_daemon_thread

REPORTS = Counter("afterpod_clearml_reports", "Endings appended to a ClearML task's log")

# An Event that comes after its pod's `end` would otherwise be remembered for ever.
MAX_PODS = 10_000
# Each is cut to a few hundred characters, so a report stays under the agent's 64 KiB limit.
MAX_WARNINGS = 30
TIMEOUT = urllib3.Timeout(connect=10, read=30)
# The server's default is 30 days, which is long for a token that costs one call.
TOKEN_SECONDS = 3600
# The server's error for a task that is missing, published, or not writable with these keys.
_NO_SUCH_TASK = "invalid task id"
# The characters that an HTTP header can carry.
_TOKEN = re.compile(r"[!-~]+")
_WORKLOAD_FIELD = f'"workload":"{WORKLOAD_PREFIX}'.encode()
_REQUIRED = ("CLEARML_API_HOST", "CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY")


@dataclass(frozen=True)
class ClearmlSettings:
    clearml: bool = setting(
        False,
        "Append a failed pod's ending to its ClearML task's log. Reads CLEARML_API_HOST, "
        "CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY.",
    )


@dataclass(frozen=True)
class ClearmlAccount:
    host: str
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> Self:
        # A value from a Secret often ends in a newline.
        values = {name: variables.get(name, "").strip() for name in _REQUIRED}
        if missing := [name for name, value in values.items() if not value]:
            raise UsageError(f"--clearml needs {' and '.join(missing)} in the environment")
        host, access_key, secret_key = values.values()
        if not _is_plain_url(host):
            raise UsageError(
                "CLEARML_API_HOST must be a URL such as http://clearml-apiserver:8008, "
                "with no user or password"
            )
        return cls(host.rstrip("/"), access_key, secret_key)


def _is_plain_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_address = bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return has_address and url.scheme in ("http", "https") and url.username is None


class PodNotes(msgspec.Struct, omit_defaults=True, gc=False):
    """What a pod's report will list. It is saved in the writer's state under these field names."""

    exits: dict[str, str] = {}  # each container's latest
    warnings: dict[str, str] = {}  # by Event uid
    left_out: int = 0  # Warnings over the limit
    namespace: str | None = None  # by which a purge finds the notes


class TaskReport(NamedTuple):
    task: str
    details: str  # what follows the ending and the error
    milliseconds: int
    end: End


class ReportBuilder:
    """Collects each task's exits and Warnings, and drafts a report when its pod ends."""

    def __init__(self, saved: Saved) -> None:
        self._changes = Changes()
        self._notes = Table("clearml", PodNotes, self._changes, saved)
        self._order: Recent[None] = Recent(MAX_PODS)
        self._order.update(dict.fromkeys(self._notes.uids()))

    def take_changes(self) -> Mapping[str, bytes | None]:
        return self._changes.take()

    def observe(self, record: Record) -> TaskReport | None:
        # By workload run, not by pod: in the agent's job mode some Warnings are about the Job.
        run = record.workload_uid or record.uid
        if not (run and record.workload and record.workload.startswith(WORKLOAD_PREFIX)):
            return None
        notes = self._notes.get(run) or PodNotes()
        notes.namespace = record.namespace
        if isinstance(record, End):
            self._notes.discard(run)
            self._order.pop(run, None)
            task = record.workload.removeprefix(WORKLOAD_PREFIX)
            return TaskReport(
                task, _report_text(record, notes), times.from_text(record.time) // 1_000_000, record
            )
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


def _container_text(container: Container, notes: PodNotes) -> str:
    ended = notes.exits.get(container.name)
    if container.state == "running":
        return "was running when last seen" + (f"; before that: {ended}" if ended else "")
    if not ended and container.exit_code is not None:
        return f"{container.reason}, exited with {container.exit_code}"
    waiting = f" ({container.reason})" if container.state == "waiting" and container.reason else ""
    return ended or f"was not seen to start{waiting}"


def _report_text(end: End, notes: PodNotes) -> str:
    lines = [
        *(f"{messages.subject(each)}: {_container_text(each, notes)}" for each in end.containers),
        *([f"{notes.left_out} older Warnings are left out"] if notes.left_out else []),
        *notes.warnings.values(),
        f"For its log and all its Events: afterpod why {end.uid}",
    ]
    return _prefixed(lines)


def _ending_text(end: End, ending: PodEnding) -> str:
    node = f" on node {end.node}" if end.node else ""
    pod = f"{end.namespace}/{end.pod}{node}"
    return _prefixed([f"Pod {pod} ended ({ending.cause}): {ending.message}"])


def _error_text(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return ""
    first = f"Error in container {diagnosis.container or '?'}: {diagnosis.message}"
    excerpt = diagnosis.excerpt if len(diagnosis.excerpt) > 1 else []
    return _prefixed([first, *(f"  {line}" for line in excerpt)])


def _prefixed(lines: list[str]) -> str:
    return "".join(f"[afterpod] {line}\n" for line in lines)


class ServerError(Exception):
    """A temporary failure."""


class UnknownTaskError(Exception):
    """A permanent failure: the server will never accept a report for this task."""


class _Meta(msgspec.Struct):
    result_msg: str | None = None


class _Data(msgspec.Struct):
    token: str = ""
    added: int = 0
    errors_info: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    meta: _Meta = msgspec.field(default_factory=_Meta)
    data: _Data = msgspec.field(default_factory=_Data)


class ClearmlClient:
    """The two calls that afterpod makes to a ClearML API server. Both block."""

    def __init__(self, account: ClearmlAccount) -> None:
        self._account = account
        # No retries also means no redirects, so the keys go to this host alone.
        self._pool = urllib3.PoolManager(timeout=TIMEOUT, retries=False)
        self._token: str | None = None

    def append(self, task: str, text: str, milliseconds: int) -> None:
        """Append text to a task's log as one event, which the server adds atomically."""
        event = {
            "type": "log",
            "task": task,
            "level": "error",
            "worker": "afterpod",
            "msg": text,
            "timestamp": milliseconds,
        }
        had_token = self._token is not None
        status, reply = self._add(event)
        if status == 401 and had_token:
            status, reply = self._add(event)
        if status == 200 and reply.data.added == 1:
            return
        detail = ", ".join(reply.data.errors_info or ()) or reply.meta.result_msg or ""
        if status in (200, 400) and _NO_SUCH_TASK in detail.lower():
            raise UnknownTaskError(task)
        raise ServerError(
            f"{self._account.host} added nothing (HTTP {status}){messages.quoted(detail)}"
        )

    def _add(self, event: dict[str, Any]) -> tuple[int, _Reply]:
        self._token = self._token or self._log_in()
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json-lines",
        }
        status, reply = self._call("POST", "events.add_batch", headers, msgspec.json.encode(event))
        if status == 401:
            self._token = None
        return status, reply

    def _log_in(self) -> str:
        keys = f"{self._account.access_key}:{self._account.secret_key}"
        headers = {"Authorization": f"Basic {base64.b64encode(keys.encode()).decode()}"}
        status, reply = self._call("GET", f"auth.login?expiration_sec={TOKEN_SECONDS}", headers)
        if status == 401:
            raise ServerError(
                f"{self._account.host} does not accept CLEARML_API_ACCESS_KEY and "
                "CLEARML_API_SECRET_KEY"
            )
        if status != 200 or not _TOKEN.fullmatch(reply.data.token):
            raise ServerError(
                f"{self._account.host} gave no token (HTTP {status}): CLEARML_API_HOST must name "
                "the API server, not the web UI"
            )
        return reply.data.token

    def _call(
        self, method: str, endpoint: str, headers: dict[str, str], body: bytes | None = None
    ) -> tuple[int, _Reply]:
        url = f"{self._account.host}/{endpoint}"
        headers = {**headers, "User-Agent": f"afterpod/{__version__}"}
        try:
            response = self._pool.request(method, url, body=body, headers=headers)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ServerError(f"no answer from {self._account.host}: {error}") from None
        try:
            return response.status, msgspec.json.decode(response.data, type=_Reply)
        except ValueError:  # a proxy's error page
            return response.status, _Reply()


class ClearmlOutput(Output[TaskReport]):
    name = "clearml"
    retry_seconds = (0.5, 60)
    commits_each_message = True

    def __init__(self, account: ClearmlAccount) -> None:
        self._client = ClearmlClient(account)

    def start(self, writer: Writer) -> None:
        self._reports = ReportBuilder(writer.positions)
        self._started = times.now()
        self._queries = QueryService([writer.root], warn=logging.getLogger("afterpod").warning)

    def take_changes(self) -> Mapping[str, bytes | None]:
        return self._reports.take_changes()

    def messages(self, portion: Portion) -> Iterator[tuple[TaskReport, int]]:
        unread = len(portion.data)
        for line in portion.data.split(b"\n")[:-1]:
            unread -= len(line) + 1
            try:
                record = mask_record(decode_line(line)) if _WORKLOAD_FIELD in line else None
                if record and (report := self._reports.observe(record)):
                    yield report, unread
            except ValueError as error:
                problem = f"ClearML output: skipped a damaged record: {error}"
                metrics.dropped("clearml-unreadable", problem)

    async def _judge(self, end: End) -> PodEnding:
        """Judge the pod again, with the agent's line, which can come after the `end` record."""
        # Counted from the end, so that a backlog of pods does not wait for each in turn.
        since = min(max(end.time, self._started), times.now())
        while True:
            found = await in_daemon_thread(
                lambda: self._queries.ending(end.namespace, end.uid or "")
            )
            ending = found or PodEnding(end.cause, end.message, awaits_log=False)
            waited = times.seconds_between(since, times.now())
            if not ending.awaits_log or waited >= LATE_LINES_SECONDS:
                return ending
            await asyncio.sleep(1 + waited / 10)

    def _append(self, report: TaskReport, ending: PodEnding) -> None:
        """Read the pod's error only now, off the event loop, and put it after the first line."""
        end = report.end
        diagnosis = self._queries.diagnosis(end.namespace, end.uid) if end.uid else None
        text = _ending_text(end, ending) + _error_text(diagnosis) + report.details
        self._client.append(report.task, text, report.milliseconds)

    async def send(self, message: TaskReport) -> None:
        ending = await self._judge(message.end)
        # Without the agent's line nothing is known that the task's page does not show.
        if ending.cause == "succeeded" or (ending.cause, message.end.phase) == (
            "unknown",
            "Succeeded",
        ):
            return
        try:
            await in_daemon_thread(lambda: self._append(message, ending))
            REPORTS.inc()
        except UnknownTaskError:
            metrics.dropped(
                "clearml-unknown-task",
                f"ClearML has no task {message.task!r} that these keys may write to: skipped it",
            )
        except ServerError as error:
            raise DeliveryError(f"cannot report to ClearML: {error}; trying again") from None
