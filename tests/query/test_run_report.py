"""`report` on a history whose totals are known, and what `why` and `logs` say of a CronJob."""

import csv
import io
import json

import pytest

import afterpod
from afterpod.query.model import ReportOptions, Scope
from afterpod.query.service import QueryService
from afterpod.runtime import times
from afterpod.sources.table_upkeep import save_tables
from support.scenes import Scene, ask, owner, replica

HOUR, DAY = 3600, 86400
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
BUG = "KeyError: '<b>lr'"
COUNTS = "runs", "succeeded", "failed", "cancelled", "running", "pending"
HOURS = "gpu_hours", "gpu_hours_lost", "cpu_hours", "cpu_hours_lost"


def asking(gpus, cpu):
    return {"requests": {"nvidia.com/gpu": str(gpus), "nvidia.com/gpumem": "9000", "cpu": cpu}}


def nightly(scene, errors, step=DAY):
    """Each run holds 1 GPU and half a CPU for an hour."""
    cron = owner("CronJob", "nightly", "batch/v1")
    for number, error in enumerate(errors):
        at = number * step
        job = scene.job(f"nightly-{number}", at, owned_by=cron, labels={"team": "data"})
        pod = job.pod(f"nightly-{number}-x", at, **asking(1, "500m")).start(at + 60)
        pod.prints(f"run {number}", error or "done", at=at + HOUR)
        pod.exit(int(bool(error)), at + 60 + HOUR)
        job.report("Failed" if error else "Complete", at + 61 + HOUR)


@pytest.fixture(scope="module", params=["no table", "stored table"])
def history(request, tmp_path_factory):
    """It began ten days ago."""
    root = tmp_path_factory.mktemp("history") / "archive"
    with Scene(root, start=times.shifted(times.now()[:19] + "Z", -10 * DAY)) as scene:
        nightly(scene, [None, BUG, None, ECC, None, BUG, None, None, None])
        # Two nodes of 8 GPUs for 2 hours. The victim is the first to exit.
        llm, at = owner("PyTorchJob", "llm"), 8 * DAY
        for n, error in enumerate(["RuntimeError: NCCL error: remote process exited", ECC]):
            labels = replica("worker", n) | {"team": "vision"}
            pod = scene.pod(
                f"llm-{n}", at, owned_by=llm, node=f"gpu-{n}", labels=labels, **asking(8, "4")
            )
            pod.start(at + 2 * n).prints(error, at=at + 2 * HOUR - 1 - n)
            pod.exit(1, at + 2 * HOUR + 2 * n)
        scene.event(llm, "PyTorchJobFailed", "PyTorchJob llm is failed", at + 2 * HOUR + 5)
        # A retry that works loses nothing, and the wait between the tries is not counted.
        retried = scene.job("retried", at, namespace="ci")
        retried.pod("try-1", at, **asking(0, "2")).start(at).exit(3, at + HOUR)
        retried.pod("try-2", at + HOUR, **asking(0, "2")).start(at + 2 * HOUR).exit(
            0, at + 3 * HOUR
        )
        retried.report("Complete", at + 3 * HOUR)
        scene.pod("stopped", at, namespace="ci", **asking(2, "1")).start(at).delete(at + HOUR - 1)
        scene.pod("busy", 9 * DAY, namespace="ci", **asking(1, "0")).start(9 * DAY)
        scene.pod("waits", 9 * DAY, namespace="ci", node=None, **asking(64, "1")).unschedulable(
            9 * DAY
        )
    if request.param == "stored table":
        save_tables(root, ["ml", "ci"])
    return root


def report(root, *args):
    lines = ask(root, "report", "-o", "json", *args).stdout.splitlines()
    return {row["key"]: row for row in map(json.loads, lines)}


def figures(root, *args):
    return {
        key: (*(row[name] for name in COUNTS), *(round(row[name], 1) for name in HOURS))
        for key, row in report(root, *args).items()
    }


def test_by_workload(history):
    assert figures(history) == {
        "cronjob/nightly": (9, 6, 3, 0, 0, 0, 9, 3, 4.5, 1.5),
        "pytorchjob/llm": (1, 0, 1, 0, 0, 0, 32, 32, 16, 16),
        "job/retried": (1, 1, 0, 0, 0, 0, 0, 0, 4, 0),
        "stopped": (1, 0, 0, 1, 0, 0, 2, 0, 1, 0),
        "busy": (1, 0, 0, 0, 1, 0, 24, 0, 0, 0),
        "waits": (1, 0, 0, 0, 0, 1, 0, 0, 0, 0),
    }
    first, second, *_ = report(history).values()
    assert (first["failure_rate"], first["top_error"], first["top_error_runs"]) == (0.3333, BUG, 2)
    assert first["failed_by_blame"] == {"workload": 2, "cluster": 1}
    assert (second["failed_by_blame"], second["top_error"]) == ({"cluster": 1}, ECC)


def test_the_other_groupings(history):
    ml, ci = (10, 6, 4, 0, 0, 0, 41, 35, 20.5, 17.5), (4, 1, 0, 1, 1, 1, 26, 0, 5, 0)
    assert figures(history, "--by", "namespace") == {"ml": ml, "ci": ci}
    assert figures(history, "--by", "error") == {
        ECC: (2, 0, 2, 0, 0, 0, 33, 33, 16.5, 16.5),
        BUG: (2, 0, 2, 0, 0, 0, 2, 2, 1, 1),
    }
    teams = figures(history, "--by", "label:team")
    assert {key: row[0] for key, row in teams.items()} == {"data": 9, "vision": 1, "(none)": 4}
    nodes = figures(history, "--by", "node")
    assert nodes["gpu-1"] == (1, 0, 1, 0, 0, 0, 16, 16, 8, 8)
    assert nodes["gpu-0"] == (1, 0, 0, 0, 0, 0, 16, 16, 8, 8)
    assert figures(history, "--node", "gpu-1") == {"pytorchjob/llm": nodes["gpu-1"]}


def test_the_filters(history):
    def runs(*args):
        return {key: row["runs"] for key, row in report(history, *args).items()}

    assert runs("-n", "ml", "--since", "132h") == {"cronjob/nightly": 4, "pytorchjob/llm": 1}
    assert runs("--until", "204h") == {"cronjob/nightly": 2}
    assert runs("--blame", "cluster") == {"cronjob/nightly": 1, "pytorchjob/llm": 1}
    assert runs("--state", "running") == {"busy": 1}
    assert runs("-l", "team=vision") == runs("llm") == {"pytorchjob/llm": 1}
    assert runs("job/nightly-1") == {"cronjob/nightly": 1}
    assert runs("--node", "gpu") == {}
    assert "label:KEY" in ask(history, "report", "--by", "label:", status=2).stderr
    assert "whole runs" in ask(history, "report", "--role", "worker", status=2).stderr


def test_the_table_the_page_and_the_python_api(history):
    *_, total, rest = ask(history, "report", "--limit", "2").stdout.splitlines()
    assert total.split()[1:9] == ["total", "14", "7", "4", "36.4%", "1", "1", "1"]
    assert rest.startswith("The total includes 4 more")
    page = ask(history, "report", "-o", "html").stdout
    assert "4 of 14 runs failed" in page
    assert "<b>" not in page
    assert (page.count('<rect class="bad"'), page.count('<rect class="stopped"')) == (2, 2)
    assert page.count(": 32 lost</title>") == 1
    [row] = afterpod.Archive(history).report(by="namespace", blame="workload")
    assert (row.key, row.failed, row.gpu_hours_lost) == ("ml", 2, 2)


def test_a_limited_reader_counts_only_its_own_namespace_since_its_creation(history):
    created = {"ml": times.shifted(times.now(), -2.5 * DAY)}
    service = QueryService([history], ["ml"], created=created, warn=pytest.fail)
    answer = service.report(None, Scope(), ReportOptions())
    assert [(row.key, row.runs) for row in answer.rows] == [
        ("pytorchjob/llm", 1),
        ("cronjob/nightly", 1),
    ]
    assert (answer.total.runs, sum(period.failed for period in answer.periods)) == (2, 1)


def test_no_text_of_the_csv_can_become_a_formula(scene):
    values = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a;=1", 'say "x", twice']
    for number, value in enumerate(values):
        scene.pod(f"p{number}", labels={"team": value}).start().exit(1)
    text = scene.ask("report", "--by", "label:team", "-o", "csv").stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    safe = ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "'\t'=1", "a;'=1", 'say "x", twice']
    assert sorted(row["key"] for row in rows) == sorted(safe)
    assert {(row["failed_by_blame.unknown"], row["top_error"]) for row in rows} == {
        ("1", "exit code 1")
    }


def test_why_and_logs_of_a_cron_job_whose_newest_run_succeeded(history):
    first, second, *_ = ask(history, "why", "cronjob/nightly").stdout.splitlines()
    assert first == f"cronjob/nightly: 3 of 9 runs failed, 2 of them with: {BUG}"
    assert second.startswith("  Newest run: succeeded")
    logs = ask(history, "logs", "cronjob/nightly", "--failed")
    assert "run 5" in logs.stdout.splitlines()[0]
    assert "the last failed run" in logs.stderr


def test_a_failure_before_the_runs_that_are_loaded_is_found(scene):
    nightly(scene, [BUG, *[None] * 30], step=2 * HOUR)
    scene.commit()
    save_tables(scene.root, ["ml"])
    history = scene.why("cronjob/nightly")["history"]
    assert (history["runs"], history["failed"], history["top_error"]) == (31, 1, BUG)
    assert "run 0" in scene.logs("cronjob/nightly", "--failed")[0]
