"""When `kubectl afterpod` uses the API, and when it falls back to exec.

kubectl is a script here, so that it can fail on demand. tests/deploy/ uses the
real one.
"""

import json
import shlex

import pytest

from afterpod.cli import kubectl
from afterpod.query.service import QueryService

DOWN = "Error from server (ServiceUnavailable): the server is currently unable to handle it"


@pytest.fixture
def way_in(tmp_path, monkeypatch):
    """Runs the plugin up to its choice, and returns "api" or "exec"."""

    def choose(command, served=None, error=None, may_exec=False):
        answer = shlex.quote(error or json.dumps({"afterpod": served}))
        (tmp_path / "kubectl").write_text(
            f'#!/bin/sh\ncase "$*" in\n*can-i*) exit {int(not may_exec)};;\n'
            f"*) echo {answer} {'>&2; exit 1' if error else ''};;\nesac\n"
        )
        (tmp_path / "kubectl").chmod(0o755)
        with pytest.raises(SystemExit) as ended:
            kubectl._run(command.split())
        return ended.value.code

    def verb(*_, obj=None, **__):
        raise SystemExit("api" if obj and isinstance(obj(), QueryService) else "local")

    def find_release(*_):
        raise SystemExit("exec")

    verb.callback = lambda: None
    for name in ("ARCHIVE", "CONFIG", "SERVER", "RELEASE"):
        monkeypatch.delenv(f"AFTERPOD_{name}", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(kubectl, "afterpod", verb)
    monkeypatch.setattr(kubectl, "find_release", find_release)
    return choose


@pytest.mark.parametrize(
    "error",
    [
        "Error from server (NotFound): the server could not find the requested resource",
        'Error from server (Forbidden): forbidden: User "ann" cannot get path',
        "The connection to the server was refused - did you specify the right host or port?",
        DOWN,
    ],
)
def test_without_a_working_api_it_uses_exec(way_in, caplog, error):
    assert way_in("ls", error=error) == "exec"
    assert ("is registered, but does not answer" in caplog.text) == (error == DOWN)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("why train", "api"),
        ("why train --release ops", "api"),
        ("why train --release ops/main", "api"),
        ("why train --release ops/second", "exec"),
        ("why train --release staging", "exec"),
        ("why train --archive here", "local"),
        ("verify", "exec"),
    ],
)
def test_the_api_answers_only_queries_of_its_own_release(way_in, command, expected):
    assert way_in(command, {"release": "ops/main"}, may_exec=True) == expected


@pytest.mark.parametrize(
    ("command", "release", "may_exec", "expected"),
    [
        ("logs train", "ops/main", True, "exec"),
        ("why train", "ops/main", True, "exec"),
        ("ls", "ops/main", True, "api"),
        ("ls --failed", "ops/main", True, "exec"),
        ("ls -o json", "ops/main", True, "exec"),
        ("logs train", "ops/main", False, "api"),
        ("logs train", None, True, "api"),  # the right is in the user's own namespace
    ],
)
def test_logs_on_the_nodes_go_by_exec_for_those_who_may(
    way_in, command, release, may_exec, expected
):
    served = {"release": release, "logsOnNodes": True}
    assert way_in(command, served, may_exec=may_exec) == expected
