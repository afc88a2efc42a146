"""The `--clearml` output: appends a failed pod's ending to its ClearML task's log."""

import asyncio
import base64
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any
from urllib.parse import urlsplit

import msgspec
import urllib3
from prometheus_client import Counter

from afterpod import __version__
from afterpod.archive.output_cursor import Portion
from afterpod.archive.write.writer import Writer
from afterpod.history import messages
from afterpod.history.results import LATE_LINES_SECONDS
from afterpod.history.systems.clearml import WORKLOAD_PREFIX
from afterpod.outputs.driver import DeliveryError, Output
from afterpod.query.archives import Access, Archives
from afterpod.query.log_evidence import awaits_log
from afterpod.query.lookup import find
from afterpod.query.why.diagnoses import diagnose_pods
from afterpod.records import Container, Diagnosis, End, Event, Exit, decode_line
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.scope import Scope
from afterpod.runs.targets import Target
from afterpod.runtime import metrics, times
from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import setting
from afterpod.runtime.tasks import in_daemon_thread

REPORTS = Counter("afterpod_clearml_reports", "Endings appended to a ClearML task's log")

# Each is cut to a few hundred characters, so a report stays under the agent's 64 KiB limit.
MAX_WARNINGS = 30
TIMEOUT = urllib3.Timeout(connect=10, read=30)
# The server's error for a task that is missing, published, or not writable with these keys.
_NO_SUCH_TASK = "invalid task id"
_WORKLOAD_FIELD = f'"workload":"{WORKLOAD_PREFIX}'.encode()
_END_FIELD = b'"kind":"end"'
_REQUIRED = ("CLEARML_API_HOST", "CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY")


@dataclass(frozen=True)
class ClearmlSettings:
    clearml: bool = setting(
        False,
        "Append a failed pod's ending to its ClearML task's log. Reads CLEARML_API_HOST, "
        "CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY.",
    )


def _is_plain_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_address = bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return has_address and url.scheme in ("http", "https") and url.username is None


def _exit_text(run: Exit) -> str:
    if run.exit_code is None:
        return f"ended with no known exit code ({run.reason})"
    restarts = f", in its run {run.restart + 1}" if run.restart else ""
    return f"{run.reason or 'ended'}, {messages.exited(run)}{restarts}"


def _warning_text(event: Event) -> str:
    repeats = f" ({event.count} times)" if event.count > 1 else ""
    return f"Warning at {event.time[:19]}Z, {event.reason}{repeats}{messages.quoted(event.message)}"


def _container_text(container: Container, exits: dict[str, Exit]) -> str:
    ended = _exit_text(exits[container.name]) if container.name in exits else None
    if container.state == "running":
        return "was running when last seen" + (f"; before that: {ended}" if ended else "")
    if not ended and container.exit_code is not None:
        return f"{container.reason}, exited with {container.exit_code}"
    waiting = f" ({container.reason})" if container.state == "waiting" and container.reason else ""
    return ended or f"was not seen to start{waiting}"


def _warning_lines(pod: ArchivedPod) -> list[str]:
    # In the agent's job mode some Warnings are about the Job.
    of_owner = [each for each in pod.context if each.workload == pod.workload]
    events = [r for r in (*of_owner, *pod.records) if isinstance(r, Event) and r.type == "Warning"]
    by_uid = {event.event_uid: event for event in sorted(events, key=attrgetter("count"))}
    latest = sorted(by_uid.values(), key=attrgetter("time"))
    left_out = len(latest) - MAX_WARNINGS
    lines = [f"{left_out} older Warnings are left out"] if left_out > 0 else []
    return [*lines, *map(_warning_text, latest[-MAX_WARNINGS:])]


def _error_lines(diagnosis: Diagnosis) -> list[str]:
    first = f"Error in container {diagnosis.container or '?'}: {diagnosis.message}"
    excerpt = diagnosis.excerpt if len(diagnosis.excerpt) > 1 else []
    return [first, *(f"  {line}" for line in excerpt)]


def _report(end: End, pod: ArchivedPod, diagnoses: Iterable[Diagnosis]) -> str:
    node = f" on node {end.node}" if end.node else ""
    ending = f"({pod.cause}): {messages.verdict_message(pod.verdict)}"
    exits = {container: run for (container, _), run in sorted(pod.exits.items())}
    lines = [
        f"Pod {end.namespace}/{end.pod}{node} ended {ending}",
        *(line for diagnosis in diagnoses for line in _error_lines(diagnosis)),
        *(f"{messages.subject(each)}: {_container_text(each, exits)}" for each in end.containers),
        *_warning_lines(pod),
        f"For its log and all its Events: afterpod why {end.uid}",
    ]
    return "".join(f"[afterpod] {line}\n" for line in lines)


class _Meta(msgspec.Struct):
    result_msg: str | None = None


class _Data(msgspec.Struct):
    added: int = 0
    errors_info: dict[str, Any] | None = None


class _Reply(msgspec.Struct):
    meta: _Meta = msgspec.field(default_factory=_Meta)
    data: _Data = msgspec.field(default_factory=_Data)


class ClearmlClient:
    """Every call of the API server takes the keys themselves, so no token is needed.

    https://github.com/allegroai/clearml-server/blob/27d086bca2ff/apiserver/service_repo/validators.py
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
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
        self._host = host.rstrip("/")
        keys = base64.b64encode(f"{access_key}:{secret_key}".encode()).decode()
        headers = {
            "Authorization": f"Basic {keys}",
            "Content-Type": "application/json-lines",
            "User-Agent": f"afterpod/{__version__}",
        }
        # No retries also means no redirects, so the keys go to this host alone.
        self._pool = urllib3.PoolManager(timeout=TIMEOUT, retries=False, headers=headers)

    def append(self, task: str, text: str, time: str) -> None:
        """Append text to a task's log as one event, which the server adds atomically. It blocks."""
        event = {
            "type": "log",
            "task": task,
            "level": "error",
            "worker": "afterpod",
            "msg": text,
            "timestamp": times.from_text(time) // 1_000_000,
        }
        url = f"{self._host}/events.add_batch"
        try:
            response = self._pool.request("POST", url, body=msgspec.json.encode(event))
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise self._failure(f"does not answer: {error}") from None
        status = response.status
        if status == 401:
            raise self._failure("does not accept CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY")
        try:
            reply = msgspec.json.decode(response.data, type=_Reply)
        except ValueError:  # a web page, or a proxy's error page
            advice = "CLEARML_API_HOST must name the API server, not the web UI"
            raise self._failure(f"gave no API reply (HTTP {status}): {advice}") from None
        detail = ", ".join(reply.data.errors_info or ()) or reply.meta.result_msg or ""
        if status == 200 and reply.data.added == 1:
            REPORTS.inc()
        elif status in (200, 400) and _NO_SUCH_TASK in detail.lower():
            problem = f"ClearML has no task {task!r} that these keys may write to: skipped it"
            metrics.dropped("clearml-unknown-task", problem)
        else:
            raise self._failure(f"added nothing (HTTP {status}){messages.quoted(detail)}")

    def _failure(self, problem: str) -> DeliveryError:
        return DeliveryError(f"cannot report to ClearML: {self._host} {problem}; trying again")


class ClearmlOutput(Output[End]):
    name = "clearml"
    retry_seconds = (0.5, 60)
    commits_each_message = True

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._client = ClearmlClient(variables)

    def start(self, writer: Writer) -> None:
        self._access, self._started = Access((writer.root,)), times.now()

    def messages(self, portion: Portion) -> Iterator[tuple[End, int]]:
        unread = len(portion.data)
        for line in portion.data.split(b"\n")[:-1]:
            unread -= len(line) + 1
            try:
                end = decode_line(line) if _END_FIELD in line and _WORKLOAD_FIELD in line else None
                if isinstance(end, End) and (end.workload or "").startswith(WORKLOAD_PREFIX):
                    times.from_text(end.time)  # so that it cannot fail when it is sent
                    yield end, unread
            except ValueError as error:
                problem = f"ClearML output: skipped a damaged record: {error}"
                metrics.dropped("clearml-unreadable", problem)

    def _send(self, end: End, may_wait: bool) -> bool:
        """Judge the pod again, and report it. Return False to wait for the agent's last line."""
        warn = partial(metrics.warn, self.name)
        archives = Archives(Scope(namespace=(end.namespace,)), self._access, warn)
        runs = find(archives, Target(end.uid)).runs if end.uid else []
        found = [(run, pod) for run in runs for pod in run.pods if end.uid in pod.uids]
        if not found:
            if archives.unreadable:
                raise DeliveryError(f"cannot report to ClearML: cannot read pod {end.pod}")
            metrics.dropped("clearml-unreadable", "ClearML output: a pod's records are gone")
            return True
        run, pod = found[0]
        if may_wait and awaits_log(pod):
            return False
        # Without the agent's line nothing is known that the task's page does not show.
        if pod.cause != "succeeded" and (pod.cause, end.phase) != ("unknown", "Succeeded"):
            text = _report(end, pod, diagnose_pods(archives, run.record_set, [pod]).values())
            self._client.append((end.workload or "").removeprefix(WORKLOAD_PREFIX), text, end.time)
        return True

    async def send(self, message: End) -> None:
        # Counted from the end, so that a backlog of pods does not wait for each in turn.
        since = min(max(message.time, self._started), times.now())
        while True:
            waited = times.seconds_between(since, times.now())
            if await in_daemon_thread(partial(self._send, message, waited < LATE_LINES_SECONDS)):
                return
            await asyncio.sleep(1 + waited / 10)
