"""Builds an archive of many pods and lines for the query benchmarks, and times one command."""

import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from msgspec.structs import replace

import afterpod
from afterpod.archive import layout
from afterpod.archive.maintain import rewriter
from afterpod.archive.write.batch import Batch
from afterpod.archive.write.writer import Writer, claim
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.loglines import Columns, Origin, encode_columns
from afterpod.records import Seal, decode_line
from afterpod.runtime import times

AFTERPOD = [sys.executable, "-m", "afterpod"]
RECORDING = Path(afterpod.__file__).parent / "demo/oom-killed/watch.jsonl.gz"
NAMESPACE = "ml"
# Half of the lines come from short pods, and half from one Job that runs throughout.
MINUTES, SHORT_PODS_A_MINUTE, SHORT_LINES = 200, 100, 250
WORKERS, WORKER_LINES_A_MINUTE = 50, 500
CHUNK_LINES = 50


def open_writer(root):
    settings = WriterSettings(root)
    name = claim(settings)
    writer = Writer(settings, RetentionSettings(max_size=0, min_free=0))
    writer.open()
    return writer, name


def recorded_story():
    """The records of one real pod, as a text template."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [*AFTERPOD, "import", "--archive", folder, RECORDING]
        subprocess.run(argv, check=True, capture_output=True)
        text = next(Path(folder).glob("oom-killed/*.events.jsonl")).read_text()
    first = decode_line(text.partition("\n")[0].encode())
    return text.replace('oom-killed","pod', f'{NAMESPACE}","pod'), first


def records_of(story, origin, minute):
    text, first = story
    text = text.replace(first.time[:17], minute[:17]).replace(first.uid, origin.uid)
    text = text.replace('"train"', f'"{origin.pod}"').replace(
        '"event_uid":"', f'"event_uid":"{origin.pod}'
    )
    return [replace(decode_line(x.encode()), workload=origin.workload) for x in text.splitlines()]


def chunks_of(origin, start, seconds, count, texts, chance):
    step = seconds * times.SECOND // count
    start += chance.randrange(step)
    stamps = [times.to_text(start + number * step).encode() for number in range(count)]
    for at in range(0, count, CHUNK_LINES):
        messages = chance.choices(texts, k=CHUNK_LINES)
        yield encode_columns(
            origin, Columns(stamps[at : at + CHUNK_LINES], ["stdout"] * CHUNK_LINES, messages)
        )


def build(root, minutes=MINUTES):
    chance, story = random.Random(1), recorded_story()

    def origin(pod, workload=None):
        uid = str(uuid.UUID(int=chance.getrandbits(128)))
        return Origin(NAMESPACE, pod, uid, "node-1", workload, container="main", restart=0)

    texts = [
        f"INFO trainer step={n} loss={chance.random():.6f} lr={chance.random() / 1000:.2e} "
        f"tokens_per_second={chance.randrange(10**6)} batch={chance.getrandbits(64):x}"
        for n in range(100_000)
    ]
    workers = [origin(f"worker-{n}-x", "job/long") for n in range(WORKERS)]
    writer, name = open_writer(root)
    for minute in range(minutes):
        start, batch, chunks = (1_767_225_600 + minute * 60) * times.SECOND, Batch(), []
        for worker in workers:
            if not minute:
                records = records_of(story, worker, times.to_text(start))
                batch.add_records(
                    records[: next(n for n, r in enumerate(records) if "exited" in r.message)]
                )
            chunks += chunks_of(
                worker, start + 11 * times.SECOND, 60, WORKER_LINES_A_MINUTE, texts, chance
            )
        for number in range(SHORT_PODS_A_MINUTE):
            pod = origin(f"short-{minute * SHORT_PODS_A_MINUTE + number}-x")
            records = records_of(story, pod, times.to_text(start))
            run = {"namespace": NAMESPACE, "pod": pod.pod, "uid": pod.uid, "container": "main"}
            seal = Seal(
                time=records[-1].time, message="sealed", restart=0, lines=SHORT_LINES, **run
            )
            batch.add_records([*records, seal])
            chunks += chunks_of(pod, start + 11 * times.SECOND, 2, SHORT_LINES, texts, chance)
        chance.shuffle(chunks)  # within a minute, they arrive in any order
        for chunk in chunks:
            batch.add_lines(chunk)
        writer.commit([batch])
    writer.close()
    os.close(name)


def compress(root):
    writer, name = open_writer(root)
    for file in list(layout.files(root)):
        if file.family == "logs":
            rewriter.compress(writer, file)
    writer.close()
    os.close(name)


def run_once(argv):
    """Seconds, CPU seconds, peak MB, and lines printed."""
    started = time.monotonic()
    # Through GNU time, since a child of this process would start out with this one's peak.
    with tempfile.NamedTemporaryFile("r") as usage:
        timed = ["/usr/bin/time", "-f", "%U %S %M", "-o", usage.name, *argv]
        with subprocess.Popen(timed, stdout=subprocess.PIPE) as process:
            lines = sum(
                data.count(b"\n") for data in iter(lambda: process.stdout.read(1 << 20), b"")
            )
        assert process.returncode == 0, argv
        user, system, kibibytes = map(float, usage.read().split())
    return time.monotonic() - started, user + system, kibibytes * 1024 / 1e6, lines
