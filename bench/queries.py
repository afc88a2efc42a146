"""Measures what queries cost as the archive and the target grow, beside an earlier release.

    python bench/queries.py [--baseline SOURCE] [--size 1] [--million] [--only WORD] [FOLDER]

SOURCE is a checkout of the release to compare with. At size 1 it needs 2 GB, and 9 GB more with
--million. With a FOLDER, the archives are built there once and kept. It needs GNU time.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import afterpod
import query_archives as archives
from afterpod.archive import layout
from afterpod.archive.write.batch import Batch
from afterpod.sources.table_upkeep import save_tables

PACKAGE = Path(afterpod.__file__).parent
# What a worker of `serve` does for a request, in a process of its own.
PAGES = {
    "archivedpods": "from afterpod.server.answers import PodsRequest, pod_list; "
    "list(pod_list(PodsRequest(Scope(), {'limit': '500'}), service))",
    **{
        path: "from afterpod.server.ui.pod_lists import Parameters, list_values; "
        f"list_values(service, Parameters({{'since': '{archives.LAST_DAY}'}}), '{path}')"
        for path in ("/", "/pods")
    },
}
SERVICE = (
    "import pathlib, sys; from afterpod.query.service import QueryService, Scope; "
    "service = QueryService([pathlib.Path(sys.argv[1])], warn=print); "
)
FLAT = ["why train-0-0-x", "why node/node-3", f"ls --failed --since {archives.LAST_DAY}", *PAGES]
MONTH = archives.at(archives.END - 30 * archives.DAY)
FLAT += [f"report --since {MONTH}", f"report --since {MONTH} --by node -o html"]
LISTS = ["ls", "ls -o json"]
ROWS = [
    (archives.many_pods, 50_000, [*FLAT, *LISTS]),
    (archives.cron_job, 14_400, ["why cronjob/report"]),
    (archives.restarts, 2000, ["why looping"]),
    (archives.large_job, 5000, ["why job/large", "logs job/large --tail 1"]),
    (archives.pod_without_status, 500_000, ["why long"]),
    (archives.pod_without_status, 5_000_000, ["why long"]),
]
MILLION = [
    (archives.many_pods, 1_000_000, [*FLAT, *LISTS]),
    (archives.cron_job, 90 * 1440, ["why cronjob/report"]),
]
MAX_RUNS, REPEAT_SECONDS = 9, 15  # a query is repeated until it has reached one of these
WAIT_PODS, WAIT_CHANGES, WAIT_SECONDS = 1000, 10, 30


def cost(package, words, root, meanwhile=lambda: None):
    """CPU-seconds and peak MiB. GNU time measures, or the child would inherit this one's peak."""
    with tempfile.NamedTemporaryFile("r") as usage:
        argv = ["/usr/bin/time", "-qf", "%U %S %M", "-o", usage.name, sys.executable]
        if words in PAGES:
            argv += ["-c", SERVICE + PAGES[words], root]
        else:
            argv += ["-m", "afterpod", *words.split(), "--archive", root]
        environment = os.environ | {"PYTHONPATH": str(package.parent)}
        with subprocess.Popen(argv, env=environment, stdout=subprocess.DEVNULL) as process:
            meanwhile()
        assert process.returncode == 0 or words.startswith("wait"), argv  # which times out
        user, system, kibibytes = map(float, usage.read().split())
    return user + system, kibibytes / 1024


def median_cost(package, words, root):
    costs = []
    while len(costs) < MAX_RUNS and sum(cpu for cpu, _ in costs) < REPEAT_SECONDS:
        costs.append(cost(package, words, root))
    return statistics.median_high(costs)


def cost_of_waiting(package, pods):
    """Wait on a Job that gains a pod every two seconds."""
    with tempfile.TemporaryDirectory() as root, archives.writing(Path(root)) as commit:
        job = archives.Reference(kind="Job", name="large", uid=archives.uid_of("large"))

        def add(numbers):
            batch = Batch()
            for number in numbers:
                archives.add_pod(batch, "ml", f"large-{number}", archives.END - 100, job)
            commit(batch)

        def grow():
            for number in range(pods, pods + WAIT_CHANGES):
                time.sleep(2)
                add([number])

        with_job = Batch()
        with_job.add_records([archives.job_status("ml", job, archives.END - 100, "Created")])
        commit(with_job)
        add(range(pods))
        words = f"wait job/large --settle 1000d --timeout {WAIT_SECONDS}s"
        return cost(package, words, root, grow)


def print_row(words, size, ours, *baseline):
    compared = "".join(f" {cpu:.2f} | {cpu / ours[0]:.1f} |" for cpu, _ in baseline)
    print(f"| `{words}` | {size} | {ours[0]:.2f} | {ours[1]:.0f} |{compared}", flush=True)


def main(options, folder):
    packages = [PACKAGE, *([options.baseline / "plugin/afterpod"] if options.baseline else [])]
    for package in packages:
        compileall.compile_dir(package, quiet=1)  # as pip does
    print("| Query | Archive | CPU s | Peak MiB | Baseline's CPU s | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    for build, full_size, queries in ROWS + MILLION * options.million:
        count = round(full_size * options.size)
        root = folder / f"{build.__name__}-{count}"
        for words in (words for words in queries if options.only in f"{words} {root.name}"):
            if not root.exists():
                build(root, count)
                began = time.process_time()
                save_tables(root, layout.folders(root))
                print(
                    f"| building the run table | {root.name} | {time.process_time() - began:.2f} |"
                )
            save_tables(root, layout.folders(root))  # as a running writer does
            able = packages[:1] if words in PAGES else packages
            print_row(words, root.name, *(median_cost(each, words, root) for each in able))
    if options.only in "wait":
        pods = round(WAIT_PODS * options.size)
        print_row("wait", f"{pods} pods", *(cost_of_waiting(each, pods) for each in packages))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--size", type=float, default=1, help="a factor for every size")
    parser.add_argument("--million", action="store_true")
    parser.add_argument("--only", default="", help="the rows whose query or archive has this text")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments, arguments.folder or Path(temporary))
