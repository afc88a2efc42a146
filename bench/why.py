"""Measures what the diagnosis adds to `afterpod why`, on one pod and on a job of 64 ranks.

    python bench/why.py

Each command runs as a new process, with and without the diagnosis, so the figures include
importing the engine and compiling its patterns. It needs 1 GB in the temporary folder.
"""

import compileall
import gzip
import json
import operator
import random
import resource
import statistics
import string
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import afterpod
from afterpod.runtime import times

ROUNDS = 15
RECORDING = Path(afterpod.__file__).parent / "demo/ddp-slow"
CULPRIT, VICTIM = "ddp-slow-1-s2mc7", "ddp-slow-2-dvcfq"
ERROR = "Target 7 is out of bounds"
WITH = "from afterpod.cli.main import main; main()"
WITHOUT = (
    "import afterpod.query.why.diagnoses as d; "
    f"d.diagnose_pods, d.suspected_errors = lambda *_: {{}}, lambda *_: []; {WITH}"
)


def step(number):
    return f"F 2026-12-26 07:21:00,123 INFO train step {number} loss {1 / (number + 1):.6f} lr 3e-4"


def bar_piece(_):
    return "P " + "\repoch 3:  30%|###       | 296/1000 [00:20<00:24, 28.70it/s]" * 260


def verbose_test(number):
    """No two lines alike, an error word in every third, and a failure at the very start."""
    if number == 0:
        return f"F FAIL: test_targets: {ERROR}"
    name = "".join(random.Random(number).choices(string.ascii_lowercase, k=24))
    return f"F tests/test_{name[:8]}.py::test_{name}{'_error' * (number % 3 == 0)} PASSED"


# The target, its ranks, what each prints before its recorded log, and what replaces that log.
SCENARIOS = {
    "a pod with 2,000 lines": (CULPRIT, 1, step, 2000),
    "a pod with 1,000,000 lines": (CULPRIT, 1, step, 1_000_000),
    "a pod with a 100 MB progress bar": (CULPRIT, 1, bar_piece, 6400),
    "a pod with 2,000 lines of tests": (CULPRIT, 1, verbose_test, 2000),
    "a failed test 4,900 lines above its summary": (CULPRIT, 1, verbose_test, 4900, "1 failed"),
    "64 ranks with 10,000 lines each": ("job/ddp-slow", 64, step, 10_000),
}


def write_input(folder, ranks, make_line, count, summary=None):
    """Copy the demo's job: its culprit, and one of its victims for each further rank."""
    watch = gzip.decompress((RECORDING / "watch.jsonl.gz").read_bytes()).decode().splitlines()
    kept = [line for line in watch if json.loads(line)["object"]["kind"] == "Job"]
    for rank in range(ranks):
        model = VICTIM if rank else CULPRIT
        [log] = RECORDING.glob(f"logs/*_{model}_*/main/0.log")
        name, uid = f"{model}-{rank}" if rank else model, str(uuid.uuid4())
        own = (line for line in watch if json.loads(line)["object"]["metadata"]["name"] == model)
        kept += [x.replace(model, name).replace(log.parts[-3].split("_")[2], uid) for x in own]
        recorded = log.read_bytes()
        start = times.from_text(recorded.split()[0].decode()) - times.SECOND
        path = folder / f"logs/team-a_{name}_{uid}/main/0.log"
        path.parent.mkdir(parents=True)
        with path.open("wb") as file:
            for number in range(count):
                file.write(f"{times.to_text(start + number)} stderr {make_line(number)}\n".encode())
            file.write(f"{times.to_text(start + count)} stderr F {summary or ''}\n".encode())
            file.write(b"" if summary else recorded)
    (folder / "watch.jsonl").write_text("\n".join(kept) + "\n")


def run(program, *args):
    """Return the command's output and its CPU-seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    argv = [sys.executable, "-c", program, *map(str, args)]
    output = subprocess.run(argv, check=True, capture_output=True, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return output, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def drop_stored_diagnoses(archive):
    """Leave `why` the slow case, as in an older archive: it has to read the logs."""
    for path in archive.glob("*/*.events.jsonl"):
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(line for line in lines if b'"kind":"diagnosis"' not in line))


def measure(target, *shape):
    with tempfile.TemporaryDirectory() as folder:
        source, archive = Path(folder, "input"), Path(folder, "archive")
        write_input(source, *shape)
        run(WITH, "import", source, "--archive", archive)
        drop_stored_diagnoses(archive)
        seconds = {WITHOUT: [], WITH: []}
        for program in [WITHOUT, WITH] * ROUNDS:
            output, cpu = run(program, "why", target, "--archive", archive)
            if (ERROR in output.partition("\n")[0]) != (program == WITH):
                raise SystemExit(f"wrong answer: {output[:300]}")
            seconds[program].append(cpu)
        # A machine's speed drifts, so each run is compared with the one just before it.
        added = map(operator.sub, seconds[WITH], seconds[WITHOUT])
        return statistics.median(seconds[WITHOUT]), statistics.median(added)


if __name__ == "__main__":
    compileall.compile_dir(Path(afterpod.__file__).parent, quiet=1)
    print("| `why` on | Without a diagnosis | Added by it |\n|---|--:|--:|")
    for title, scenario in SCENARIOS.items():
        without, added = measure(*scenario)
        print(f"| {title} | {without:.3f} | {added:.3f} |", flush=True)
