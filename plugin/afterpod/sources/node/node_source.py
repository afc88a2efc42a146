"""`run --node-logs`: holds the node's log files from the start, and reads them when it may."""

import asyncio
import logging
import os
import sys

from afterpod.archive.write.writer_settings import WriterSettings
from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.tasks import until_first_ends
from afterpod.sources.cluster.watch_settings import ScopeSettings
from afterpod.sources.intake import Intake
from afterpod.sources.node.container_filter import Choice
from afterpod.sources.node.expected_runs import Accounts
from afterpod.sources.node.file_tailer import Context
from afterpod.sources.node.file_watcher import FileWatcher
from afterpod.sources.node.hold_budget import keep_within
from afterpod.sources.node.hold_folder import DEFAULT_NAME, HoldFolder
from afterpod.sources.node.node_settings import NodeLogSettings
from afterpod.sources.node.scheduler import TailScheduler

log = logging.getLogger("afterpod")

# How often the budget is checked, and folders that cannot be watched are listed.
UPKEEP_SECONDS = 1


class NodeLogs:
    def __init__(
        self, settings: NodeLogSettings, writer: WriterSettings, scope: ScopeSettings
    ) -> None:
        assert settings.node_logs
        if sys.platform != "linux":
            raise UsageError("--node-logs needs Linux: elsewhere, use --api-logs")
        self._pods = pods = settings.node_logs.resolve()
        try:
            os.scandir(pods).close()
        except OSError as error:
            raise AfterpodError(f"cannot read --node-logs {pods}: {error.strerror}") from None
        parent = (settings.hold_dir or pods.parent / DEFAULT_NAME).resolve()
        if parent.is_relative_to(pods):
            raise UsageError(f"--hold-dir must be outside {pods}, or kubelet will delete it")
        self._settings = settings
        self._choice = Choice(settings, scope.namespace)
        self._finder = FileWatcher(pods, HoldFolder(parent, writer), self._choice.wants)
        self._is_reading = False
        self._finder.adopt_held()
        self._finder.rescan()

    async def hold(self) -> None:
        """Runs from the very start, also while another process still has the archive."""
        log.info("holding the log files of %s", self._pods)
        metrics.ready.set()
        await until_first_ends([self._keep_finding(), self._keep_up()])

    async def read(self, intake: Intake) -> None:
        with self._finder.hold.claimed():
            self._is_reading = True
            accounts = Accounts(self._finder, self._choice, intake)
            context = Context(self._settings, intake, self._finder, self._choice, accounts)
            await TailScheduler(context).run()

    async def _keep_finding(self) -> None:
        while True:
            await self._finder.events.wait()
            self._finder.catch_up()

    async def _keep_up(self) -> None:
        finder = self._finder
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            if finder.needs_rescan:
                finder.rescan()
            if not self._is_reading:
                finder.forget_released()
            if self._is_reading or not finder.hold.is_claimed():
                keep_within(self._settings.max_held, finder)
