"""Runs afterpod and Fluent Bit in turn on the same input, and prints Markdown.

It needs Linux, and 5 GB of memory.
"""

import argparse
import contextlib
import os
import platform
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import default_install
import footprint
import throughput

JOBS = {
    job.__name__: job
    for job in (
        default_install.relay_bulk,
        default_install.relay_trickle,
        throughput.forward_with_map,
        throughput.forward,
        throughput.node_files,
        throughput.variants,
        throughput.small_chunks,
        footprint.large_cluster,
    )
}


@dataclass(frozen=True)
class Bench:
    lines: int
    runs: int
    scratch: str | None
    baseline: Path | None

    @contextlib.contextmanager
    def folder(self):
        with tempfile.TemporaryDirectory(prefix="bench", dir=self.scratch) as name:
            Path(name, "out").mkdir()
            yield Path(name)


def machine():
    model = (
        Path("/proc/cpuinfo")
        .read_text()
        .partition("model name")[2]
        .partition("\n")[0]
        .strip("\t: ")
    )
    found = [f"{os.cpu_count()} cores of {model}", f"Python {platform.python_version()}"]
    if shutil.which("fluent-bit"):
        found += subprocess.check_output(["fluent-bit", "--version"], text=True).splitlines()[:1]
    return ", ".join(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"any of: {', '.join(JOBS)} (default: all)"
    )
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3, help="the median run is shown")
    parser.add_argument("--scratch", help="a folder on the disk to measure, with 8 GB free")
    parser.add_argument("--baseline", type=Path, help="another version's plugin folder, to compare")
    chosen = parser.parse_args()
    if unknown := set(chosen.jobs) - JOBS.keys():
        parser.error(f"there is no job {unknown.pop()}")
    print(machine())
    for name in chosen.jobs or JOBS:
        print(f"\n### {JOBS[name].__doc__}\n", flush=True)
        JOBS[name](Bench(chosen.lines, chosen.runs, chosen.scratch, chosen.baseline))


if __name__ == "__main__":
    main()
