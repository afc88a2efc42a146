"""The Python API gives the commands' answers and errors."""

import json
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from click.testing import CliRunner

import afterpod
from afterpod.cli.main import afterpod as command_line
from support import REPO, product
from support.scenes import Scene


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("api") / "archive"
    product.afterpod("demo", "--archive", root)
    return root


@pytest.mark.parametrize(
    ("words", "target", "arguments"),
    [
        ("why job/ddp-slow", "job/ddp-slow", {}),
        ("wait job/train -n job-backoff", "job/train", {"namespace": "job-backoff"}),
        ("ls --failed -l job-name", None, {"failed": True, "selector": "job-name"}),
        ("ls --until 2100-01-01", None, {"until": datetime(2100, 1, 1, tzinfo=UTC)}),
        ("ls --since 9000d", None, {"since": timedelta(9000)}),
        ("logs job/ddp-slow --index 1 --tail 3", "job/ddp-slow", {"index": 1, "tail": 3}),
        ("logs --grep error -i", None, {"grep": "error", "ignore_case": True}),
        (
            "events --warnings -n a -n team-a",
            None,
            {"warnings": True, "namespace": ["a", "team-a"]},
        ),
    ],
)
def test_a_method_answers_as_its_command_does(root, words, target, arguments):
    verb = words.split()[0]
    printed = product.afterpod(*words.split(), "--archive", root, "-o", "json", check=False).stdout
    answer = getattr(afterpod.Archive(root), verb)(target, **arguments)
    if verb in ("why", "wait"):
        found, wanted = json.loads(msgspec.json.encode(answer)), json.loads(printed)
        assert found["diagnosis"]
    else:
        found = json.loads(msgspec.json.encode(list(answer)))
        wanted = [json.loads(line) for line in printed.splitlines()]
        assert found
    assert found == wanted


@pytest.mark.parametrize(
    ("words", "target", "arguments", "error"),
    [
        ("why job/ddp-slo", "job/ddp-slo", {}, "NotFoundError"),
        ("why job/", "job/", {}, "UsageError"),
        ("ls --since yesterday", None, {"since": "yesterday"}, "UsageError"),
        ("ls -n ../ml", None, {"namespace": "../ml"}, "UsageError"),
        ("logs --tail -5", None, {"tail": -5}, "UsageError"),
        ("logs --grep (", None, {"grep": "("}, "UsageError"),
        ("wait job/none --timeout 0", "job/none", {"timeout": 0}, "WaitTimeoutError"),
        ("wait job/none --timeout infs", "job/none", {"timeout": float("inf")}, "UsageError"),
        ("wait node/node-1 --timeout 0", "node/node-1", {"timeout": 0}, "UsageError"),
        ("report node/node-1", "node/node-1", {}, "UsageError"),
    ],
)
def test_bad_input_raises_the_commands_message(root, words, target, arguments, error):
    with pytest.raises(getattr(afterpod, error)) as raised:
        getattr(afterpod.Archive(root), words.split()[0])(target, **arguments)
    done = CliRunner().invoke(command_line, [*words.split(), "--archive", str(root)])
    assert done.exit_code
    assert re.sub(r"^\w+: ", "", str(raised.value)) in done.stderr


def test_a_misspelt_filter_is_not_ignored(root):
    with pytest.raises(TypeError, match="namespaces"):
        afterpod.Archive(root).ls(namespaces="ml")


def test_a_followed_log_yields_lines_as_they_arrive(tmp_path):
    with Scene(tmp_path) as scene:
        pod = scene.pod("live").start().prints("first")
        scene.commit()
        lines = afterpod.Archive(tmp_path).logs("live", follow=True)
        assert next(lines).message == "first"
        pod.prints("second", at=5)
        scene.commit()
        assert next(lines).message == "second"


def test_the_manuals_example_runs_and_importing_loads_nothing_else(root):
    example = re.search(r"```python\n(.*?)```", (REPO / "docs/python.md").read_text(), re.DOTALL)[1]
    check = "import sys, afterpod; assert not {'msgspec', 'afterpod.api'} & sys.modules.keys()\n"
    printed = subprocess.check_output(
        [sys.executable, "-c", check + example],
        cwd=root.parent,
        env=product.environment(),
        text=True,
    )
    assert printed.startswith("error [rank1]: IndexError: Target 7 is out of bounds.\n")
    assert "oom-killed train oom-killed\n" in printed
