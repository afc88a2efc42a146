"""The shared parts that the pipeline hands to every source of log lines."""

from dataclasses import dataclass

from afterpod.archive.write.committer import Committer
from afterpod.loglines import Redactor
from afterpod.sources.cluster.tracker import ScopeSettings, Tracker


@dataclass(frozen=True)
class Intake:
    committer: Committer
    tracker: Tracker
    redact: Redactor
    scope: ScopeSettings
    node: str | None  # from --node
