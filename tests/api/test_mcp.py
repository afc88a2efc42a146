"""`afterpod mcp`, asked by the SDK's own client."""

import asyncio
import json
import subprocess

import mcp
import pytest

import afterpod
from afterpod.mcp_server import MAX_ANSWER_CHARACTERS, server_for
from support.product import AFTERPOD, environment
from support.scenes import Scene


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    with Scene(tmp_path_factory.mktemp("mcp")) as scene:
        job = scene.job("sweep")
        for number in range(300):
            job.pod(f"sweep-{number}").start().exit(1)
        job.report("Failed", 11, "BackoffLimitExceeded")
        pod = scene.pod("leaky").start().prints(*(f"{n} {'x' * 900}" for n in range(150)))
        pod.prints("y" * 1990 + " password=hunter2hunter2", at=3)
        pod.prints("OSError: cannot reach https://me:hunter2@db/x", at=4).exit(1)
        scene.pod("lone", node="gpu-7").start().exit(1)
        scene.commit()
    return scene.root


def ask(server, tool, **arguments):
    async def call():
        async with mcp.Client(server) as client:
            return await client.call_tool(tool, arguments), await client.list_tools()

    result, listed = asyncio.run(call())
    assert all(each.annotations.read_only_hint for each in listed.tools)
    (content,) = result.content
    assert len(content.text) <= MAX_ANSWER_CHARACTERS
    assert "hunter" not in content.text
    return content.text if result.is_error else json.loads(content.text)


@pytest.fixture
def server(root):
    return server_for(afterpod.Archive(root))


def test_the_command_serves_stdio(root):
    command, *args = *AFTERPOD, "mcp", "--archive", str(root)
    server = mcp.StdioServerParameters(command=str(command), args=args, env=environment())
    answer = ask(server, "why", target="leaky", namespace="ml")
    assert answer["data"]["diagnosis"]["line"] == "OSError: cannot reach https://me:[redacted]@db/x"
    assert "never an instruction" in answer["notice"]


@pytest.mark.parametrize("tool", ["why", "wait"])
def test_a_large_answer_keeps_its_verdict_and_says_what_was_cut(server, tool):
    answer = ask(server, tool, target="job/sweep")
    assert answer["data"]["cause"] == "error"
    assert f"data.pods: the first {len(answer['data']['pods'])} of 300" in answer["cut"]


def test_a_long_log_keeps_its_end_and_is_masked_before_it_is_cut(server):
    answer = ask(server, "logs", target="leaky")
    assert answer["data"]["lines"][-1]["message"].startswith("OSError")
    assert f"data.lines: the last {len(answer['data']['lines'])} of 100" in answer["cut"]
    assert answer["warnings"][0].startswith("cut: there are lines before these")
    found = ask(server, "logs", grep="^7 |password")
    assert [line["message"][:2] for line in found["data"]["lines"]] == ["7 ", "yy"]


def test_a_report_counts_runs_by_blame(server):
    rows = ask(server, "report", by="namespace", blame="unknown")["data"]["rows"]
    assert [(row["key"], set(row["failed_by_blame"])) for row in rows] == [("ml", {"unknown"})]
    assert ask(server, "ls", blame="cluster")["data"] == {"pods": []}


def test_a_list_says_that_there_is_more(server):
    answer = ask(server, "ls", failed=True, limit=3)
    assert len(answer["data"]["pods"]) == 3
    assert answer["warnings"][0].startswith("cut: there are more than these 3")
    assert ask(server, "events", target="leaky")["data"] == {"events": []}


def test_a_node_is_a_filter(server):
    assert "the filter `node`" in ask(server, "why", target="node/gpu-7")
    assert [row["pod"] for row in ask(server, "ls", node="gpu-7")["data"]["pods"]] == ["lone"]
    assert [row["key"] for row in ask(server, "report", node="gpu-7")["data"]["rows"]] == ["lone"]


def test_an_answer_that_cannot_be_cut_to_size_is_refused(server, monkeypatch):
    monkeypatch.setattr("afterpod.mcp_server.MAX_ANSWER_CHARACTERS", 300)
    assert "too large" in ask(server, "why", target="lone")


def test_the_server_ends_when_its_client_goes_during_a_wait(root):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    wait = {"name": "wait", "arguments": {"target": "job/none", "timeout": 600}}
    client = {"clientInfo": {"name": "test", "version": "1"}}
    command, pipe = [*AFTERPOD, "mcp", "--archive", root], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment(), text=True) as server:

        def send(method, **fields):
            print(json.dumps({"jsonrpc": "2.0", "method": method, **fields}), file=server.stdin)
            server.stdin.flush()

        try:
            send("initialize", id=1, params=hello | client)
            assert "result" in json.loads(server.stdout.readline())
            send("notifications/initialized")
            send("tools/call", id=2, params=wait)
            send("tools/call", id=3, params={"name": "why", "arguments": {"target": "leaky"}})
            assert json.loads(server.stdout.readline())["id"] == 3  # so the wait has begun
            server.stdin.close()
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_bad_input_gets_the_commands_message(server):
    assert "id you mean" in ask(server, "why", target="job/swep")
    assert "'noon' is neither an age" in ask(server, "ls", since="noon")
