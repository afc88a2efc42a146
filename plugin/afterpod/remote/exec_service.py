"""Answers queries through `kubectl exec`, wherever the release keeps its logs."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from afterpod.query.model import LogBatch, LogOptions, LogResult, Scope
from afterpod.query.service import QueryService
from afterpod.remote.api_client import RemoteService
from afterpod.remote.api_format import Query, is_endless
from afterpod.remote.exec_client import ExecClient, ExecConnection
from afterpod.remote.local_copy import LocalCopy, warn_of_node
from afterpod.remote.release import ReleasePod
from afterpod.runtime.errors import AfterpodError, UsageError

log = logging.getLogger("afterpod")


class ExecService(RemoteService):
    """Asks the archiver. If that lacks the logs, it answers on a copy, which `cleanup` removes."""

    def __init__(self, client: ExecClient, cleanup: ExitStack) -> None:
        super().__init__(ExecConnection(client, client.release.archiver), warn=log.warning)
        self._client, self._cleanup = client, cleanup

    def _ask(self, query: Query, arguments: dict[str, Any]) -> Any:
        name, target, options = query.name, arguments.get("target"), arguments.get("options")
        needs_logs = name not in ("events", "spec") and getattr(options, "diagnose", True)
        if self._client.release.logs_kept_on != "nodes" or not needs_logs:
            return super()._ask(query, arguments)
        scope: Scope = arguments["scope"]
        is_list = name in ("ls", "report", "overview")
        only_failed = is_list or getattr(options, "failed", False)
        if not (target or only_failed or replace(scope, node=None).filters_pods):
            return self._logs_by_node(scope, arguments["options"])
        scope = replace(scope, node=arguments.get("node") or scope.node)
        follow = is_endless(name, arguments)
        copy = self._cleanup.enter_context(LocalCopy(self._client, follow, only_ends=is_list))
        copy.from_archiver(lambda s: s.export_history(target, scope, follow, only_failed))
        if not copy.has_history and name != "wait":
            return super()._ask(query, arguments)  # only the archiver can suggest near names
        os.environ["AFTERPOD_INVOKED_AS"] = self._client.invoked_as
        answer = getattr(QueryService([copy.archive], warn=log.warning), name)(**arguments)
        if name == "logs":
            answer.batches = _while_copied(answer.batches, copy)
        return _while_copied(answer, copy) if name == "wait" else answer

    def _logs_by_node(self, scope: Scope, options: LogOptions) -> LogResult:
        """Ask each node in turn, since a copy of all lines would be too large."""

        def logs_on(pod: ReleasePod) -> LogResult:
            connection = ExecConnection(self._client, pod)
            return RemoteService(connection, warn=log.warning).logs(None, scope, options)

        def batches() -> Iterator[LogBatch]:
            is_whole = bool(readers)
            for pod in readers:
                try:
                    yield from logs_on(pod).batches
                except UsageError:
                    raise
                except AfterpodError as error:
                    warn_of_node(pod.node, error)
                    is_whole = False
            if not is_whole:
                raise AfterpodError("not every node's logs could be read")

        if len(readers := self._client.release.readers_on(scope.node)) == 1:
            return logs_on(readers[0])
        if options.follow:
            raise UsageError(
                "each node has its own logs: to follow them, give a TARGET, -l or --node"
            )
        return LogResult(batches(), False, "", 0, set(), 0, 0, [])


def _while_copied(polls: Iterator[Any], copy: LocalCopy) -> Iterator[Any]:
    """Fail once a stream has ended, or the answer would only seem to be quiet."""
    for poll in polls:
        yield poll
        if copy.error:
            raise copy.error
