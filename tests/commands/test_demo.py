"""The demo, from the checkout and installed outside it."""

import os
import shutil
import subprocess
import sys

import pytest

from support import REPO
from support.product import afterpod, environment, records
from support.writing import lines, opened


def test_the_demo_is_a_replay_whose_printed_commands_work(tmp_path):
    shown = afterpod("demo", "--archive", "my archive", cwd=tmp_path).stdout
    assert "This is a replay" in shown
    assert "job/ddp-slow: error: [rank1]: IndexError: Target 7" in shown.partition("$ afterpod")[2]
    assert shown.endswith("  afterpod ui --archive 'my archive'\n")
    first = records(tmp_path / "my archive")
    kinds = {"log", "event", "pod", "exit", "end", "job", "diagnosis", "outcome"}
    assert kinds == {record["kind"] for record in first}
    [outcome] = records(tmp_path / "my archive", kind="outcome", workload="job/ddp-slow")
    assert "IndexError: Target 7" in outcome["diagnosis"]["line"]
    afterpod("demo", "--archive", "my archive", cwd=tmp_path)
    assert records(tmp_path / "my archive") == first
    if not shutil.which("jq"):
        pytest.skip("jq is not installed")
    commands = [line for line in shown.splitlines() if line.startswith(("  grep", "  jq"))]
    assert len(commands) == 2
    for command in commands:
        assert "32Mi memory limit" in subprocess.check_output(
            command, shell=True, cwd=tmp_path, text=True
        )


def test_the_demo_repeats_no_line_that_an_earlier_release_received(tmp_path):
    with opened(tmp_path, "demo") as writer:
        writer.commit([lines("oom-killed", ["as it came over Forward"])])
    afterpod("demo", "--archive", tmp_path)
    assert len(records(tmp_path, kind="log")) == 1


ASK_MCP = """
import asyncio, mcp
async def ask():
    server = mcp.StdioServerParameters(command="venv/bin/afterpod", args=["mcp", "--archive", "0"])
    async with mcp.Client(server) as client:
        print((await client.call_tool("why", {"target": "job/ddp-slow"})).content[0].text)
asyncio.run(ask())
"""


def test_the_demo_works_installed_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    if not (REPO / ".git").exists():
        pytest.skip("this is no git checkout")
    run("git", "clone", "--quiet", REPO, "clone")
    run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
    run(sys.executable, "-m", "venv", "venv")
    pip = "venv/bin/python", "-m", "pip", "--quiet"
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    for number, source in enumerate([next(tmp_path.glob("dist/*.whl")), f"git+file://{REPO}"]):
        run(*pip, "install", "--no-compile", source, env=clean)
        shown = run(
            "venv/bin/afterpod", "demo", "--archive", str(number), env=environment(PYTHONPATH="")
        )
        assert "IndexError: Target 7 is out of bounds" in shown
        assert records(tmp_path / str(number), kind="log")
        asked = f"import afterpod; print(afterpod.Archive('{number}').why('job/ddp-slow').cause)"
        assert run("venv/bin/python", "-c", asked, env=clean) == "error\n"
        if number == 0:
            run(*pip, "install", "--no-compile", f"{source}[mcp]", env=clean)
            assert "Target 7 is out of bounds" in run("venv/bin/python", "-c", ASK_MCP, env=clean)
        run(*pip, "uninstall", "--yes", "afterpod", env=clean)
