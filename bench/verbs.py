"""CPU time of compression beside `gzip -1`, and of the commands that work on a whole archive."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from afterpod.archive import layout
from afterpod.archive.maintain import rewriter
from afterpod.archive.write.writer import Writer, claim
from afterpod.archive.write.writer_settings import RetentionSettings, WriterSettings
from apiserver import Objects
from load import Load


def cost(*command, stdout=subprocess.DEVNULL):
    """Run it, and return its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(list(map(str, command)), stdout=stdout, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def afterpod(title, archive, verb, *arguments):
    seconds = cost(sys.executable, "-m", "afterpod", verb, "--archive", archive, *arguments)
    print(f"| {title} | {seconds:.2f} | |", flush=True)


def compress(archive):
    files = [file for file in layout.files(archive) if file.family == "logs"]
    with tempfile.TemporaryFile() as out:
        seconds = cost("gzip", "-1", "-c", *(file.path for file in files), stdout=out)
        print(f"| `gzip -1` | {seconds:.2f} | {os.fstat(out.fileno()).st_size / 1e6:.1f} |")
    settings = WriterSettings(archive, files[0].writer)
    lock, writer = claim(settings), Writer(settings, RetentionSettings())
    writer.open()
    began = time.process_time()
    for file in files:
        rewriter.compress(writer, file)
    seconds = time.process_time() - began
    writer.close()
    os.close(lock)
    size = sum(file.other_form.path.stat().st_size for file in files)
    print(f"| afterpod's compression, with the index | {seconds:.2f} | {size / 1e6:.1f} |")


def write_inputs(root, load, pods):
    load.write_files(root / "node")
    with (root / "train.log").open("wb") as text:
        for _, lines in load.file_lines():
            text.writelines(line.split(b" ", 3)[3] for line in lines.splitlines(keepends=True))
    objects = Objects(load.namespaces)
    items = [json.loads(objects.pod(number)) for number in range(pods)]
    items += [json.loads(objects.event(number, pods))["object"] for number in range(5 * pods)]
    (root / "objects.json").write_text(json.dumps({"kind": "List", "items": items}, indent=4))


def main(root, lines, pods):
    write_inputs(root, Load(lines), pods)
    archive = root / "archive"
    print("| Work | CPU s | MB |\n|---|--:|--:|")
    afterpod(f"`import`, a node's files of {lines:,} lines", archive, "import", root / "node/pods")
    afterpod("`import`, the same as plain text", root / "text", "import", root / "train.log")
    title = f"`import`, {pods:,} pods and {5 * pods:,} Events"
    afterpod(title, root / "objects", "import", root / "objects.json")
    compress(archive)
    afterpod("`usage`", archive, "usage")
    afterpod("`verify`", archive, "verify")
    afterpod("`purge`, one pod of 50", archive, "purge", "-n", "team-0", "train-0")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--pods", type=int, default=2000)
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench") as name:
        main(Path(name), chosen.lines, chosen.pods)
