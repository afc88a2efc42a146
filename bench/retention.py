"""How many lines a full archive holds, and the CPU that takes, scaled up to the chart's budget."""

import random
import tempfile
import time
import uuid
from pathlib import Path

from afterpod.archive.maintain import retention, usage
from afterpod.archive.write.batch import Batch
from afterpod.archive.write.writer import Writer, claim
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from afterpod.loglines import Line, Origin, encode_each
from afterpod.runtime import times

BUDGET, CHART_BUDGET, LINES_A_SECOND = 8 << 20, 45 << 30, 10_000
# The pods that write to one namespace's files, and how many lines of a pod arrive together.
SHAPES = (10, 200), (30, 10), (300, 3)


def chunks(pods, together):
    rng, now = random.Random(1), time.time_ns()
    uids = [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(pods)]
    origins = [
        Origin("ml", f"train-{uid[:5]}", uid, container="main", restart=0, workload="job/train")
        for uid in uids
    ]
    number = 0
    while True:
        for origin in origins:
            lines = []
            for _ in range(together):
                number += 1
                now += rng.randrange(2 * times.SECOND // LINES_A_SECOND)
                text = (
                    f"INFO trainer line={number:09d} loss={rng.random():.6f} lr=3e-4 "
                    f'msg="batch done" shard=/data/shards/{rng.getrandbits(64):016x}.tar '
                    f"tokens_per_second={number % 99991} status=ok"
                )
                lines.append(Line(times.to_text(now), text, "stdout"))
            yield encode_each(origin, lines)


def measure(root, pods, together):
    """Write until the first deletion, after which the archive holds the least."""
    settings = WriterSettings(root)
    claim(settings)
    writer = Writer(settings, RetentionSettings(max_size=BUDGET, min_free=0))
    writer.open()
    source, cpu, sent = chunks(pods, together), 0, 0
    while True:
        batch = Batch()
        for _ in range(600 // together):
            batch.add_lines(next(source))
            sent += together
        writer.commit([batch])
        began = time.process_time()
        plan, _ = retention.prepare(writer)
        retention.delete_files(writer, plan)
        cpu += time.process_time() - began
        if plan.expiring:
            break
    writer.close()
    found = usage.measure(root, ["ml"])
    each = found.bytes / found.lines
    hours = CHART_BUDGET * 0.8 / each / LINES_A_SECOND / 3600
    print(
        f"| {pods} | {together} | {each:.0f} | {hours:.0f} "
        f"| {cpu / sent * LINES_A_SECOND * 1000:.0f}m |",
        flush=True,
    )


if __name__ == "__main__":
    print("| Pods in a namespace | Lines together | Bytes a line | Hours in 45Gi | CPU |")
    print("|--:|--:|--:|--:|--:|")
    for shape in SHAPES:
        with tempfile.TemporaryDirectory(prefix="bench") as name:
            measure(Path(name), *shape)
