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
from afterpod.runtime.errors import AfterpodError, UsageError, WaitTimeoutError, parsed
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


class _Endings(Filters, total=False):
    failed: bool
    state: str | None
    blame: str | None


class _ReportArguments(_Endings, total=False):
    by: str
    limit: int | None


class _LogArguments(Filters, total=False):
    container: str | None
    follow: bool
    previous: bool
    failed: bool
    tail: int | None
    grep: str | None
    ignore_case: bool
    context_lines: int | None


def _as_typed(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().isoformat()
    return f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value)


def _filled(settings: type[T], given: Mapping[str, Any]) -> T:
    """Fill a dataclass of settings through its flags' parsers, for the same checks and errors."""
    fields = {field.name: field for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    if unknown := given.keys() - fields.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    values = {}
    for name, value in given.items():
        parse, default = fields[name].metadata["option"].parse, fields[name].default
        if value is None or isinstance(default, bool):
            values[name] = default if value is None else bool(value)
        elif default == ():
            items = [value] if isinstance(value, str) else value
            values[name] = tuple(parsed(parse, item, name) for item in items)
        else:
            values[name] = parsed(parse, _as_typed(value), name)
    return settings(**values)


def _scope_and(settings: type[T], given: Mapping[str, Any]) -> tuple[Scope, T]:
    filters = {name: value for name, value in given.items() if name in Filters.__annotations__}
    own = {name: value for name, value in given.items() if name not in filters}
    return _filled(Scope, filters), _filled(settings, own)


def _optional(target: str | None) -> Target | None:
    return None if target is None else parsed(Target.parse, target)


def _path(path: AnyPath | None) -> Path | None:
    return None if path is None else parsed(expanded, Path(path))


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
        return self._service.why(parsed(Target.parse, target), _filled(Scope, filters)).answer

    def ls(
        self, target: str | None = None, *, newest_first: bool = False, **given: Unpack[_Endings]
    ) -> Iterator[Row]:
        """List current and deleted pods, oldest first. They are read as they are used."""
        scope, only = _scope_and(Endings, given)
        options = ListOptions(only.failed, True, only.state, only.blame, newest_first=newest_first)
        return self._service.ls(_optional(target), scope, options)

    def report(self, target: str | None = None, **given: Unpack[_ReportArguments]) -> list[Totals]:
        """Count runs, their failures, and the hours that they used and lost."""
        return self._service.report(_optional(target), *_scope_and(ReportOptions, given)).rows

    def logs(self, target: str | None = None, **given: Unpack[_LogArguments]) -> Iterator[Log]:
        """Stream log lines in time order. A bad request raises here, before the first line."""
        result = self._service.logs(_optional(target), *_scope_and(LogOptions, given))
        if result.gaps:
            log.warning("lines may be missing: %s", result.gaps[0].message)
        return (line for batch in result.batches for line in batch.lines if line)

    def events(
        self, target: str | None = None, *, warnings: bool = False, **filters: Unpack[Filters]
    ) -> list[Event]:
        """List Events, oldest first, each with its latest count."""
        scope = _filled(Scope, filters)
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
        scope, options = _filled(Scope, filters), _filled(WaitOptions, given)
        name = parsed(Target.parse, target)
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
    return Archive._of(sources.api_service(sources.kubectl_flags(context, _path(kubeconfig))))
