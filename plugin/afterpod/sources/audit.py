from afterpod.records import Record
from afterpod.sources.cluster.tracker import Tracker


def is_audit_tag(tag: str) -> bool:
    return False


def audit_records(entries: memoryview, tracker: Tracker) -> list[Record]:
    raise NotImplementedError
