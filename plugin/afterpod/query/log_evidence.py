"""Gives the judges the last lines of the few pods whose verdict is only in their log."""

from afterpod.query.archives import Archives
from afterpod.query.logs.merge import Selection
from afterpod.query.logs.partial_lines import tail
from afterpod.query.pods import ArchivedPod
from afterpod.query.record_set import RecordSet
from afterpod.records import Log


def connect_logs(archives: Archives, record_set: RecordSet) -> RecordSet:
    """Nothing is read until a verdict needs it, and then all such pods are read in one pass."""

    def read_tail(pods: list[ArchivedPod], count: int) -> list[Log]:
        return tail(Selection(archives, record_set, pods), count)

    record_set.read_tail = read_tail
    return record_set
