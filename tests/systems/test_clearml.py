"""The ClearML output, against the stand-in, with recorded pods renamed as the agent names them."""

import socket
from urllib.request import urlopen

import msgpack
import pytest

from support import REPO
from support.clearml import SECRET_KEY, Clearml, reply
from support.product import Daemon, afterpod, eventually, free_port
from support.scenes import Scene

OOM, PULL, UNKNOWN, FINE = ("a" * 32, "b" * 32, "c" * 32, "d" * 32)


def add_pods(archive, scenarios):
    """One for each task, into the files of the writer that `run` will be."""
    paths = [archive.with_name(f"{task}.jsonl") for task in scenarios]
    for path, scenario in zip(paths, scenarios.values(), strict=True):
        watch = (REPO / "tests/recordings/cluster" / scenario / "watch.jsonl").read_text()
        path.write_text(watch.replace('"name":"train"', f'"name":"clearml-id-{path.stem}"'))
    afterpod("import", "--archive", archive, "--writer", "main", *paths)


def reporter(archive, server, *args, **env):
    options = "--clearml", "--no-cluster", "--listen", f"unix:{archive}.sock", *args
    return Daemon(archive, *options, env={**server.environment, **env})


def test_each_failure_is_reported_once_and_an_unknown_task_is_counted(tmp_path):
    archive, port = tmp_path / "archive", free_port()
    add_pods(archive, {OOM: "oom-killed", UNKNOWN: "liveness-kill", FINE: "sidecar-native"})
    with Clearml(OOM, PULL, FINE) as server:
        with reporter(archive, server, "--metrics", f"127.0.0.1:{port}"):
            counts = (
                'afterpod_drops_total{reason="clearml-unknown-task"} 1.0',
                "afterpod_clearml_reports_total 1.0",
            )

            def are_counted():
                with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
                    return set(counts) <= set(page.read().decode().splitlines())

            eventually(are_counted, 60)
        add_pods(archive, {PULL: "image-pull"})
        with reporter(archive, server):
            eventually(lambda: server.logs[PULL], 60)

    [oom], [pull] = server.logs[OOM], server.logs[PULL]
    assert server.logs[FINE] == []
    assert "(oom-killed)" in oom["msg"]
    assert "container main: OOMKilled, exited with 137" in oom["msg"]
    assert "container main: was not seen to start" in pull["msg"]
    assert "Failed to pull image" in pull["msg"].partition("Warning at")[2]


def test_the_report_quotes_the_error_from_the_pods_log(tmp_path):
    with Scene(tmp_path / "archive") as scene:
        trace = "Traceback (most recent call last):", '  File "a.py", line 1', "KeyError: 'lr'"
        pod = scene.pod(f"clearml-id-{OOM}").start().prints(*trace, stream="stderr")
        pod.event("Unhealthy", "probe failed", 5, "Warning").exit(1)
    [events] = tmp_path.glob("archive/ml/*.events.jsonl")  # as an earlier release left it
    events.write_text(events.read_text().replace("probe failed", "secret=Hunt2"))
    with Clearml(OOM) as server, reporter(tmp_path / "archive", server):
        [report] = eventually(lambda: server.logs[OOM], 60)
    assert report["msg"].splitlines()[1:3] == [
        "[afterpod] Error in container main: KeyError: 'lr'",
        "[afterpod]   Traceback (most recent call last):",
    ]
    assert "Unhealthy: secret=[redacted]" in report["msg"]


def test_the_report_lists_the_last_warnings_of_the_pod_and_its_job_once(tmp_path):
    with Scene(tmp_path / "archive") as scene:
        job = scene.job(f"clearml-id-{OOM}")
        pod = job.pod(f"clearml-id-{OOM}-abcde").start()
        for number in range(31):
            pod.event("Unhealthy", f"probe {number}", 2 + number, "Warning")
        pod.event("Unhealthy", "probe 5", 40, "Warning", count=2)
        scene.event(job.reference, "FailedCreate", "no quota", 41, "Warning")
        pod.exit(1, 50)
    with Clearml(OOM) as server, reporter(tmp_path / "archive", server):
        [report] = eventually(lambda: server.logs[OOM], 60)
    warnings = [line.partition("Z, ")[2] for line in report["msg"].splitlines() if "Z, " in line]
    assert "2 older Warnings are left out" in report["msg"]
    assert warnings == [
        *(f"Unhealthy: probe {number}" for number in range(2, 31) if number != 5),
        "Unhealthy (2 times): probe 5",
        "FailedCreate: no quota",
    ]


def test_the_report_waits_for_the_agents_line_that_comes_after_the_end(tmp_path):
    archive, labels = tmp_path / "archive", {"CLEARML": "agent-1a2b3c4d"}
    with Scene(archive) as scene:
        scene.pod(f"clearml-id-{PULL}").start().exit(1)  # its report shows that the output runs
        scene.commit()
        fine, failed = (scene.pod(f"clearml-id-{t}", labels=labels).start() for t in (FINE, OOM))
        fine.exit(0, reason="OOMKilled")
        failed.exit(0)
    with Clearml(OOM, PULL, FINE) as server, reporter(archive, server):
        eventually(lambda: server.logs[PULL], 60)
        with Scene(archive, writer="node") as late:
            fine.scene = failed.scene = late
            fine.prints(f"DONE: Running task '{FINE}', exit status 0")
            failed.prints(f"DONE: Running task '{OOM}', exit status 3")
        [report] = eventually(lambda: server.logs[OOM], 60)
    assert "(error)" in report["msg"]
    assert "exit status 3" in report["msg"]
    assert server.logs[FINE] == []


def test_it_tries_again_until_the_report_is_added(tmp_path):
    add_pods(tmp_path / "archive", {OOM: "oom-killed"})
    with Clearml(OOM) as server:
        indexing = {"Error when indexing events batch": 1}
        server.faults = [
            (502, "<html>Bad Gateway"),
            reply(200, data={"added": 0, "errors": 1, "errors_info": indexing}),
            reply(401, 30, "Invalid token"),
        ]
        with reporter(tmp_path / "archive", server) as daemon:
            eventually(lambda: "clearml works again" in daemon.log, 60)
    assert len(server.logs[OOM]) == 1


def test_wrong_keys_are_named_and_archiving_goes_on(tmp_path):
    archive = tmp_path / "archive"
    add_pods(archive, {OOM: "oom-killed"})
    with Clearml(OOM) as server:
        with (
            reporter(archive, server, CLEARML_API_ACCESS_KEY="other") as daemon,
            socket.socket(socket.AF_UNIX) as sender,
        ):
            eventually(lambda: "does not accept CLEARML_API_ACCESS_KEY" in daemon.log, 60)
            sender.connect(f"{archive}.sock")
            sender.sendall(msgpack.packb(["app", 1, {"log": "hello"}, {"chunk": "one"}]))
            assert msgpack.unpackb(sender.recv(100)) == {"ack": "one"}
        assert SECRET_KEY not in daemon.log
        with reporter(archive, server):
            assert len(eventually(lambda: server.logs[OOM], 60)) == 1


def test_the_address_of_the_web_ui_is_named_as_the_cause(tmp_path):
    add_pods(tmp_path / "archive", {OOM: "oom-killed"})
    with Clearml(OOM) as server:
        server.faults = [(200, "<!doctype html>")]
        with reporter(tmp_path / "archive", server) as daemon:
            eventually(lambda: "must name the API server, not the web UI" in daemon.log, 60)


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        ({"CLEARML_API_SECRET_KEY": ""}, "--clearml needs CLEARML_API_SECRET_KEY"),
        ({"CLEARML_API_HOST": "127.0.0.1:8008"}, "CLEARML_API_HOST must be a URL"),
    ],
)
def test_a_bad_environment_is_a_usage_error(tmp_path, env, complaint):
    with Clearml() as server:
        options = "--archive", tmp_path / "a", "--no-cluster", "--listen", f"unix:{tmp_path}/s"
        done = afterpod("run", "--clearml", *options, env=server.environment | env, check=False)
    assert done.returncode == 2
    assert complaint in done.stderr
