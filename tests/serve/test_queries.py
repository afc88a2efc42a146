"""Every query gives the same answer through the server as on the archive itself."""

import re
from urllib.parse import quote

import pytest

from afterpod.query.model import LogOptions, PageRequest, Scope, Target
from afterpod.query.service import QueryService
from afterpod.remote.api_client import RemoteService
from afterpod.remote.api_connections import DirectConnection
from afterpod.runtime.errors import AfterpodError
from support.api_server import http_server
from support.product import afterpod
from support.scenes import ask
from support.serving import served


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setenv("AFTERPOD_TOKEN", "token-of-ann")
    connection = DirectConnection(server.url, None, server.folder / "ca.crt")
    return RemoteService(connection, warn=pytest.fail)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("why job/etl", 0),
        ("why job/etl -o json --lines 3", 0),
        ("why pytorchjob/llm --all", 0),
        ("why -l app=etl -o json", 0),
        ("why node/node-1 -o json", 0),
        ("why job/etk", 1),
        ("why job/etl --attempt 7", 1),
        ("logs job/etl --collapse --timestamps", 0),
        ("logs again", 0),
        ("logs pytorchjob/llm --failed --tail 2 -o json", 0),
        ("logs --grep € -C 1", 0),
        ("logs --grep absent", 1),
        ("logs --grep (", 2),
        ("logs done -c absent", 1),
        ("events pytorchjob/llm -o wide --warnings", 0),
        ("events -o json", 0),
        ("ls --failed -o json", 0),
        ("ls -l app!=etl --until 2026-01-01T00:00:30Z -o json", 0),
        ("report --by node --state failed -o csv", 0),
        ("wait job/etl --timeout 0", 1),
        ("wait done --for archived --timeout 0 -o json", 0),
        ("wait live --timeout 0", 124),
    ],
)
@pytest.mark.parametrize("user", ["admin", "ann"])
def test_output_and_exit_code_are_the_local_ones(server, remote, user, command, code):
    words = [*command.split(), *(["-n", "ml"] if user == "ann" else [])]
    local, far = ask(server.archive, *words, status=code), remote(user, *words)

    def without_source(text):
        text = text.replace(f" in {server.archive}", " in the archive")
        return re.sub(r" --(archive|server|server-ca) [^\s\"]+", "", text)

    assert far.exit_code == code
    assert without_source(far.stdout) == without_source(local.stdout)
    if "etk" not in command or user == "admin":  # a team gets no suggestion from elsewhere
        assert without_source(far.stderr) == without_source(local.stderr)


def test_a_report_has_only_the_callers_namespaces(remote):
    assert "rival" in remote("admin", "report").stdout
    own = remote("ann", "report", "-A", "-o", "html").stdout
    assert "job/etl" in own
    assert "rival" not in own


def test_the_suggested_command_comes_back_to_the_server(server, remote):
    expected = f"afterpod logs etl-x -n ml --server {server.url} --server-ca "
    assert expected in remote("ann", "why", "job/etl", "-o", "json").stdout


def test_typed_answers_are_equal(server, client):
    local, scope = QueryService([server.archive], warn=pytest.fail), Scope(namespace=("ml",))
    target, page = Target("etl", "job"), PageRequest(at_end=True, before=3)
    far, near = (each.why(target, scope, details=True) for each in (client, local))
    assert far.details
    assert (far.timeline, far.details) == (near.timeline, near.details)
    assert client.log_page(target, scope, LogOptions(), page) == local.log_page(
        target, scope, LogOptions(), page
    )
    assert client.target_names(scope) == local.target_names(scope)
    assert client.namespaces() == {"ml"}


def test_following_gets_lines_that_are_written_later(server, client, monkeypatch):
    pod = server.scene.pod("talker", namespace="chat").start().prints("one")
    server.scene.commit()
    server.reviews.rights["cho"] = {"chat"}
    monkeypatch.setenv("AFTERPOD_TOKEN", "token-of-cho")  # it is read for each request
    batches = client.logs(Target("talker"), Scope(), LogOptions(follow=True)).batches
    lines = (line.message for batch in batches for line in batch.lines)
    assert next(lines) == "one"
    pod.prints("two", at=5)
    server.scene.commit()
    assert next(lines) == "two"


def test_pods_are_listed_in_pages(get):
    whole = get("namespaces/ml/archivedpods", "ann").body["items"]
    paged, token = [], ""
    for _ in range(3):
        page = get(f"namespaces/ml/archivedpods?limit=3&continue={quote(token)}", "ann").body
        paged += page["items"]
        token = page["metadata"].get("continue")
    assert (len(whole), paged, token) == (9, whole, None)


def test_one_pod_and_its_log(get):
    assert get("namespaces/ml/archivedpods/etl-x", "ann").body["status"]["cause"] == "error"
    log = get("namespaces/ml/archivedpods/etl-x/log?tailLines=1&timestamps=true", "ann").body
    assert log == "2026-01-01T00:00:03.001000000Z KeyError: 'prix €'\n"
    assert get("namespaces/ml/archivedpods/absent", "ann").body["reason"] == "NotFound"
    accept = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io,application/json"}
    table = get("namespaces/ml/archivedpods?labelSelector=app%3Detl", "ann", accept).body
    assert [row["cells"][:3] for row in table["rows"]] == [["etl-x", "Failed", "error"]]


@pytest.mark.parametrize(
    ("path", "code", "said"),
    [
        ("archivedpods?limit=many", 400, "limit"),
        ("archivedpods?continue=x", 400, "continue token"),
        ("archivedpods?fieldSelector=spec.x=1", 400, "metadata.name"),
        ("archivedpods?watch=1", 405, "cannot be watched"),
        ("queries/purge/log", 404, "no query"),
        ("queries/export_history/log", 404, "no query"),
        ("queries/why/log?target=train", 400, "target"),
        ('queries/ls/log?scope={"newer":1}', 400, "'newer'"),
        ("queries/ls/log?protocol=1", 400, "same release"),
        ("queries/ls/log?newer=1", 400, "'newer'"),
        ('queries/ls/log?scope={"namespace":["../x"]}', 400, "not a namespace"),
        ('queries/ls/log?scope={"since":"soon"}', 400, "soon"),
        ('queries/logs/log?options={"tail":-2}', 400, "tail"),
        ("nothing", 404, "no such path"),
    ],
)
def test_a_bad_request_gets_a_status_that_names_the_cause(get, path, code, said):
    answer = get(path, "admin")
    assert (answer.code, answer.body["kind"], answer.body["code"]) == (code, "Status", code)
    assert said in answer.body["message"]


@pytest.mark.parametrize("method", ["DELETE", "POST", "PUT", "PATCH"])
def test_nothing_can_be_written(get, method):
    assert get("namespaces/ml/archivedpods/etl-x", "admin", method=method).code == 405


def test_an_answer_that_is_cut_off_is_an_error(monkeypatch):
    monkeypatch.setenv("AFTERPOD_TOKEN", "t")
    with http_server(lambda _: (200, {"value": []})) as cut:
        service = RemoteService(DirectConnection(cut.url, None, None), warn=pytest.fail)
        with pytest.raises(AfterpodError, match="before the answer was complete"):
            list(service.ls(None, Scope()))


def test_with_logs_on_the_nodes_it_gives_verdicts_and_says_where_logs_are(server, tmp_path):
    with served(tmp_path, server.archive, "--logs-on-nodes") as other:
        options = {"env": {"AFTERPOD_TOKEN": "token-of-admin", "AFTERPOD_SERVER": other.url}}
        why = afterpod("why", "job/etl", **options)
        logs = afterpod("logs", "job/etl", check=False, **options)
        for words in (["ls", "--failed"], ["report"], ["why", "node/node-1"]):
            assert "has no log lines" in afterpod(*words, **options).stderr
    assert "job/etl" in why.stdout
    assert "nodes' own disks" in why.stderr
    assert (logs.returncode, logs.stdout) == (1, "")
    assert "the logs of job/etl are on node-1" in logs.stderr
