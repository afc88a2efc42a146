"""The real clearml-agent. CONTRIBUTING.md says how to switch this on."""

import json

import pytest

from support.clearml_agent import MEMORY, VENV, AgentServer, glue
from support.product import afterpod, eventually

pytestmark = pytest.mark.skipif(not VENV, reason="AFTERPOD_TEST_CLEARML_AGENT is not set")

TASKS = {
    "oom-killed": "print('loading', flush=True)\nshards = [b'x' * 2**25 for _ in range(64)]\n",
    "error": "print('epoch 0')\nprint({}['warmup_steps'])\n",
    "succeeded": "print('last night: Process failed, exit code 1')\n",
    "deleted": "import time\nprint('stop', 'me', flush=True)\ntime.sleep(600)\n",
}


def test_each_task_gets_its_cause_and_a_failed_one_a_report(cluster, namespace, tmp_path):
    def ask(*args):
        return afterpod(*args, "-o", "json", "--archive", archive, check=False)

    def reports(task):
        return [event["msg"] for event in server.logs[task] if event["worker"] == "afterpod"]

    def has_ended():
        assert agent.poll() is None, "the glue has stopped"
        if any("stop me" in event["msg"] for event in server.logs[tasks["deleted"]]):
            server.tasks[tasks["deleted"]]["status"] = "stopped"  # as the Abort button does
        return len(daemon.records(kind="pod", gone=True)) == len(daemon.records(kind="end")) == 4

    archive = tmp_path / "archive"
    with cluster.network():
        server = AgentServer()
    tasks = {cause: server.enqueue(code) for cause, code in TASKS.items()}
    options = "--api-logs", "--clearml", "-n", namespace
    with (
        server,
        cluster.daemon(archive, *options, env=server.environment) as daemon,
        glue(cluster, namespace, server, tmp_path) as agent,
    ):
        eventually(has_ended, 600, "the glue to run the tasks and delete their pods")
        eventually(lambda: sum(len(reports(task)) for task in tasks.values()) >= 3, 120)

    assert {record["exit_code"] for record in daemon.records(kind="exit")} == {0}
    statuses = [server.tasks[task]["status"] for task in tasks.values()]
    assert statuses == ["failed", "failed", "completed", "stopped"]
    answers = {cause: json.loads(ask("why", f"clearml/{t}").stdout) for cause, t in tasks.items()}
    assert [answer["cause"] for answer in answers.values()] == list(TASKS)
    assert "KeyError" in answers["error"]["diagnosis"]["line"]
    failed = map(json.loads, ask("ls", "--failed").stdout.splitlines())
    assert {row["cause"] for row in failed} == {"oom-killed", "error"}
    waits = [ask("wait", f"clearml/{task}").returncode == 0 for task in tasks.values()]
    assert waits == [False, False, True, False]
    [of_kill], [of_error], of_success, [of_abort] = map(reports, tasks.values())
    assert "(oom-killed)" in of_kill
    assert MEMORY in of_kill
    assert "(error)" in of_error
    assert "KeyError" in of_error
    assert "aborted" in of_abort
    assert not of_success
