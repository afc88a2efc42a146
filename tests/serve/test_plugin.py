"""When `kubectl afterpod` uses the API, and when it falls back to exec.

kubectl is imitated, so that it can fail on demand. tests/deploy/ uses the real one.
"""

import pytest

from support.kubectl import ImitatedCluster

DOWN = "Error from server (ServiceUnavailable): the server is currently unable to handle it"


@pytest.fixture
def way_in(tmp_path):
    """Runs the plugin, and tells its choice from the last thing that it asked kubectl for."""

    def choose(command, served=None, **cluster):
        cluster = ImitatedCluster(tmp_path, served, **cluster)
        choose.said = cluster.run(*command.split(), code=1).stderr  # no way leads to an archive
        if not (calls := list(cluster.calls().values())):
            return "local"
        return "exec" if "pods" in calls[-1] else "api" if "/queries/" in calls[-1][-1] else None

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
def test_without_a_working_api_it_uses_exec(way_in, error):
    assert way_in("ls", error=error) == "exec"
    assert ("is registered, but does not answer" in way_in.said) == (error == DOWN)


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
