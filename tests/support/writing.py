"""Writes archives through the real writer, without a daemon."""

import contextlib
import os
from pathlib import Path

from afterpod.archive.maintain import retention
from afterpod.archive.write.batch import Batch
from afterpod.archive.write.writer import Writer, claim
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.loglines import Line, Origin, encode_each
from afterpod.records import End
from afterpod.sources.table_upkeep import failed_among

TIME = "2026-01-01T00:00:00.000000000Z"


def lines(namespace, texts, pod="train", batch=None, **origin):
    batch = batch or Batch()
    origin = Origin(namespace, pod, f"uid-of-{pod}", **origin)
    batch.add_lines(encode_each(origin, [Line(TIME, text) for text in texts]))
    return batch


def ending(namespace, pod="train", uid=None):
    batch = Batch()
    batch.add_records(
        [
            End(
                time=TIME,
                namespace=namespace,
                pod=pod,
                uid=uid,
                message="over",
                phase="Failed",
                cause="error",
            )
        ]
    )
    return batch


@contextlib.contextmanager
def opened(root, writer="main", **limits):
    settings = WriterSettings(root, writer)
    name = claim(settings)
    try:
        opened = Writer(settings, RetentionSettings(**{"min_free": 0, **limits}))
        opened.open()
        try:
            yield opened
        finally:
            opened.close()
    finally:
        os.close(name)


def expire(writer):
    """Make one pass of retention, and return the gaps that it wrote."""
    plan, gaps = retention.prepare(writer, find_failed=failed_among)
    batch = Batch()
    batch.add_records(gaps)
    writer.commit([batch])
    retention.delete_files(writer, plan)
    return gaps


def backdate(root, day, namespace="*"):
    """As if today's files had been written on that day."""
    for path in [
        *root.glob(f"{namespace}/*.jsonl"),
        *root.glob(f".afterpod/index/{namespace}/*.idx"),
    ]:
        if path.name > day + "~":
            path.rename(path.with_name(day + path.name[10:]))


def bytes_read(query):
    """How much the kernel hands this thread for a query, once its modules are loaded."""

    def so_far():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    before = so_far()
    query()
    return so_far() - before


def disk_use(root):
    """It allows for files that go while it counts."""
    total = 0
    for folder, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(folder, name))
    return total
