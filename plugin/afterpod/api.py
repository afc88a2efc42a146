"""The Python API. A method parses its arguments as the command line does, and asks the service."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

from afterpod.query.model import (
    Answer,
    Endings,
    ForbiddenError,
    ListOptions,
    LogOptions,
    NotFoundError,
    ReportOptions,
    Row,
    Scope,
    Target,
    Totals,
    WaitOptions,
)
from afterpod.query.service import QueryService
from afterpod.records import Event, Log
from afterpod.remote.api_format import UnavailableError
from afterpod.runtime.errors import AfterpodError, UsageError, WaitTimeoutError
from afterpod.runtime.user_files import expanded

__all__ = [
    "AfterpodError",
    "Answer",
    "Archive",
    "Event",
    "Filters",
    "ForbiddenError",
    "Log",
    "NotFoundError",
    "Row",
    "Totals",
    "UnavailableError",
    "UsageError",
    "WaitTimeoutError",
    "connect",
]

T = TypeVar("T")
AnyPath = str | os.PathLike[str]

log = logging.getLogger("afterpod")


class Filters(TypedDict, total=False):
    """The keyword arguments of every method. Each means what the flag of its name does."""

    namespace: str | Sequence[str] | None
    selector: str | None
    since: str | datetime | timedelta | None
    until: str | datetime | timedelta | None
    node: str | None
    cluster: str | None
    role: str | None
    index: int | None
    attempt: int | None


def _as_typed(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().isoformat()
    return f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value)


def _parsed(settings: type[T], given: Mapping[str, Any]) -> T:
    """Fill a dataclass of settings through its flags' parsers, for the same checks and errors."""
    fields = {field.name: field for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    if unknown := given.keys() - fields.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    values = {}
    for name, value in given.items():
        parse, default = fields[name].metadata["option"].parse, fields[name].default
        try:
            if value is None or isinstance(default, bool):
                values[name] = default if value is None else bool(value)
            elif default == ():
                values[name] = tuple(map(parse, [value] if isinstance(value, str) else value))
            else:
                values[name] = parse(_as_typed(value))
        except ValueError as error:
            raise UsageError(f"{name}: {error}") from None
    return settings(**values)


def _target(text: str) -> Target:
    try:
        return Target.parse(text)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _optional(text: str | None) -> Target | None:
    return None if text is None else _target(text)


def _path(path: AnyPath | None) -> Path | None:
    try:
        return None if path is None else expanded(Path(path))
    except ValueError as error:
        raise UsageError(str(error)) from None


class Archive:
    """An archive on this machine, or several that are read as one. Threads can share it.

    A target is a pod's name, a uid, or KIND/NAME such as job/train.
    """

    def __init__(self, path: AnyPath, *more: AnyPath) -> None:
        roots = filter(None, map(_path, (path, *more)))
        self._service = QueryService(roots, specs=True, warn=log.warning)

    @classmethod
    def _of(cls, service: QueryService) -> Self:
        archive = cls.__new__(cls)
        archive._service = service
        return archive

    def why(self, target: str, **filters: Unpack[Filters]) -> Answer:
        """Say how the target's newest run ended, and which error explains it."""
        return self._service.why(_target(target), _parsed(Scope, filters)).answer

    def ls(
        self,
        target: str | None = None,
        *,
        failed: bool = False,
        state: str | None = None,
        blame: str | None = None,
        newest_first: bool = False,
        **filters: Unpack[Filters],
    ) -> Iterator[Row]:
        """List current and deleted pods, oldest first. They are read as they are used."""
        only = _parsed(Endings, {"state": state, "blame": blame})
        options = ListOptions(failed, state=only.state, blame=only.blame, newest_first=newest_first)
        return self._service.ls(_optional(target), _parsed(Scope, filters), options)

    def report(
        self,
        target: str | None = None,
        *,
        by: str = "workload",
        failed: bool = False,
        state: str | None = None,
        blame: str | None = None,
        limit: int | None = None,
        **filters: Unpack[Filters],
    ) -> list[Totals]:
        """Count runs, their failures, and the hours that they used and lost."""
        given = {"by": by, "failed": failed, "state": state, "blame": blame, "limit": limit}
        scope, options = _parsed(Scope, filters), _parsed(ReportOptions, given)
        return self._service.report(_optional(target), scope, options).rows

    def logs(
        self,
        target: str | None = None,
        *,
        container: str | None = None,
        follow: bool = False,
        previous: bool = False,
        failed: bool = False,
        tail: int | None = None,
        grep: str | None = None,
        ignore_case: bool = False,
        context_lines: int | None = None,
        **filters: Unpack[Filters],
    ) -> Iterator[Log]:
        """Stream log lines in time order. A bad request raises here, before the first line."""
        given = {
            "container": container,
            "follow": follow,
            "previous": previous,
            "failed": failed,
            "tail": tail,
            "grep": grep,
            "ignore_case": ignore_case,
            "context_lines": context_lines,
        }
        scope, options = _parsed(Scope, filters), _parsed(LogOptions, given)
        result = self._service.logs(_optional(target), scope, options)
        if result.gaps:
            log.warning("lines may be missing: %s", result.gaps[0].message)
        return (line for batch in result.batches for line in batch.lines if line)

    def events(
        self, target: str | None = None, *, warnings: bool = False, **filters: Unpack[Filters]
    ) -> list[Event]:
        """List Events, oldest first, each with its latest count."""
        scope = _parsed(Scope, filters)
        return self._service.events(_optional(target), scope, only_warnings=warnings)

    def wait(
        self,
        target: str,
        *,
        goal: Literal["ended", "archived"] = "ended",
        timeout: str | float | timedelta | None = None,
        fail_when_stuck: str | float | timedelta | None = None,
        on_events: Callable[[list[Event]], object] = lambda _: None,
        **filters: Unpack[Filters],
    ) -> Answer:
        """Wait for the target to end, and explain it. A failed or stuck run is no error.

        `on_events` is called at each poll, with the new Events. It can raise to end the wait.
        """
        if goal not in ("ended", "archived"):
            raise UsageError(f"goal: {goal!r} is neither 'ended' nor 'archived'")
        limits = {"timeout": timeout, "fail_when_stuck": fail_when_stuck}
        given = {k: f"{v:f}s" if isinstance(v, int | float) else v for k, v in limits.items()}
        scope, options = _parsed(Scope, filters), _parsed(WaitOptions, given)
        name = _target(target)
        updates = self._service.wait(name, scope, options, until_archived=goal == "archived")
        while not (result := (update := next(updates)).result):
            on_events(update.events)
        if result.report and result.reason in (goal, "stuck" if goal == "ended" else goal):
            return result.report.answer
        raise (WaitTimeoutError if result.reason == "timeout" else AfterpodError)(
            result.problem(name)
        )


def connect(
    *,
    context: str | None = None,
    kubeconfig: AnyPath | None = None,
    server: str | None = None,
    token_file: AnyPath | None = None,
    server_ca: AnyPath | None = None,
) -> Archive:
    """Ask the cluster's archive through kubectl, or else a `server`, with your own credentials."""
    from afterpod.remote import sources  # imported late, so that a local archive opens quickly

    if server and (context or kubeconfig):
        raise UsageError("give either server, or context and kubeconfig")
    if server:
        return Archive._of(sources.server_service(server, _path(token_file), _path(server_ca)))
    given = {"context": context, "kubeconfig": _path(kubeconfig)}
    return Archive._of(sources.api_service([f"--{k}={v}" for k, v in given.items() if v]))
