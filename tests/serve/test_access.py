"""Who is let in, and what a refusal says."""

import json

import pytest
import urllib3
from click.testing import CliRunner

from afterpod.cli.main import afterpod
from afterpod.remote.api_connections import DirectConnection
from afterpod.runtime.errors import AfterpodError, UsageError
from afterpod.runtime.settings import Address
from afterpod.server.serve_settings import ServeSettings
from support.api_server import http_server
from support.credentials import make_certificate
from support.scenes import Scene
from support.serving import served

PODS = "namespaces/ml/archivedpods"
AS_ADMIN = {"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}


@pytest.mark.parametrize(
    "headers",
    [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic YTpi"}, AS_ADMIN],
    ids=["nothing", "bad token", "basic", "identity headers"],
)
@pytest.mark.parametrize("path", [PODS, "queries/namespaces/log", "/apis/archive.afterpod/v1"])
def test_an_unknown_caller_gets_401(get, path, headers):
    assert get(path, headers=headers).body["code"] == 401


def test_identity_headers_count_only_from_the_front_proxy(server, get, tmp_path):
    headers = [("X-Remote-User", "ann"), ("X-Remote-Group", "a"), ("X-Remote-Group", "b")]
    headers += [("X-Remote-Extra-Acme.com%2fscope", "read")]
    assert get(PODS, headers=headers, certificate=server.folder / "aggregator.crt").code == 200
    asked = server.reviews.asked[-1]
    assert (asked["groups"], asked["extra"]) == (["a", "b"], {"acme.com/scope": ["read"]})
    assert get(PODS, headers=AS_ADMIN, certificate=server.folder / "bystander.crt").code == 401
    assert get("archivedpods", "ann", AS_ADMIN).code == 403
    make_certificate(tmp_path, "proxy-ca")
    make_certificate(tmp_path, "aggregator", "proxy-ca")  # the right names, from another CA
    with pytest.raises(urllib3.exceptions.HTTPError):
        get(PODS, headers=AS_ADMIN, certificate=tmp_path / "aggregator.crt")
    assert "refused a client's certificate" in server.log


def test_a_refusal_names_the_right_and_is_the_same_for_an_absent_namespace(remote):
    rival, absent = (remote("ann", "ls", "-n", "ml", "-n", name) for name in ("rival", "zzz"))
    assert (rival.exit_code, rival.stdout) == (1, "")
    assert "ann may not read" in rival.stderr
    assert "`get` on the resource `pods/log`" in rival.stderr
    assert rival.stderr.replace("rival", "zzz") == absent.stderr


def test_the_scope_cannot_reach_past_the_namespace_in_the_path(get):
    assert get('namespaces/ml/queries/ls/log?scope={"namespace":["rival"]}', "ann").code == 403
    assert get('namespaces/ml/queries/ls/log?scope={"namespace":["_cluster"]}', "ann").code == 403


@pytest.mark.parametrize("command", ["ls", "logs", "why etl-secrex", "why node/node-1 --all"])
def test_without_a_namespace_each_user_gets_their_own(server, remote, command):
    assert "etl-secret" in remote("admin", *command.split()).output
    output = remote("ann", *command.split()).output
    assert not any(text in output for text in ("etl-secret", "rival", str(server.archive)))
    assert "may not read" not in output
    assert "may not read" in remote("stranger", *command.split()).stderr


@pytest.mark.parametrize("failing", ["tokenreviews", "subjectaccessreviews", "/namespaces/ml"])
def test_a_failed_review_denies_and_is_not_remembered(server, get, failing):
    user = f"user-{len(failing)}-{failing[0]}"
    server.reviews.rights[user] = {"ml"}
    server.reviews.failing = [failing]
    try:
        assert get(PODS, user).body["code"] == 503
    finally:
        server.reviews.failing = ()
    assert get(PODS, user).code == 200


def test_a_namespace_that_is_created_again_starts_empty_unless_it_inherits(server, get):
    server.reviews.rights["heir"] = {"ml", "rival"}
    assert get(PODS, "heir").body["items"]
    server.reviews.created = dict.fromkeys(["ml", "rival"], "2026-02-01T00:00:00Z")
    try:
        assert get(PODS, "heir").body["items"] == []
        assert get("namespaces/rival/archivedpods", "heir").body["items"]
        assert get(PODS, "admin").body["items"]
        server.reviews.created = {"ml": None}
        assert get(PODS, "heir").code == 403
    finally:
        server.reviews.created = {}


@pytest.mark.parametrize("path", [PODS, "queries/namespaces/log"])
def test_a_missing_archive_is_reported_without_its_path(server, get, path):
    moved = server.archive.rename(server.archive.with_name("moved"))
    try:
        message = get(path, "ann").body["message"]
    finally:
        moved.rename(server.archive)
    assert "there is no archive" in message
    assert str(server.archive) not in message


def test_each_read_is_logged_with_its_user_and_no_token(server, get):
    get(f"{PODS}/etl-x/log?container=main", "ann")
    get("namespaces/rival/archivedpods/a%0Aafterpod:%20read%20{}", "ann")
    allowed, refused = server.reads()[-2:]
    assert (allowed["user"], allowed["code"], refused["code"]) == ("ann", 200, 403)
    assert "etl-x/log" in allowed["path"]
    assert "token-of" not in server.log


def test_tokens_never_travel_in_the_clear(monkeypatch):
    monkeypatch.setenv("AFTERPOD_TOKEN", "t")
    for host in ("afterpod.invalid", "127.0.0.1.invalid", "127.0.0.256", "127.0.0.01"):
        with pytest.raises(UsageError, match="in the clear"):  # when created, before any request
            DirectConnection(f"http://{host}", None, None)
    with pytest.raises(UsageError, match="in the clear"):
        ServeSettings(listen=Address("0.0.0.0", 8443))
    with (
        http_server(lambda _: (200, None)) as elsewhere,
        http_server(lambda _: (307, None, {"Location": elsewhere.url})) as redirecting,
    ):
        with pytest.raises(AfterpodError, match="HTTP 307"):
            list(DirectConnection(redirecting.url, None, None).lines("/"))
        assert not elsewhere.requests


@pytest.mark.parametrize(
    ("saved", "works"),
    [
        (b"abc\n", True),
        (b"\xef\xbb\xbfabc\r\n", True),
        ("abc".encode("utf-16"), True),
        (b"a b", False),
    ],
)
def test_a_token_file_as_editors_save_it(tmp_path, saved, works):
    (path := tmp_path / "token").write_bytes(saved)
    with http_server(lambda request: (200, request.headers["Authorization"])) as echo:
        if works:
            (line,) = DirectConnection(echo.url, path, None).lines("/")
            assert json.loads(line) == "Bearer abc"
        else:
            with pytest.raises(UsageError, match="the token alone"):
                DirectConnection(echo.url, path, None)


@pytest.mark.parametrize("flags", [[], ["--all-clusters"]])
def test_a_cluster_wide_reader_sees_another_cluster_only_if_that_is_allowed(tmp_path, flags):
    for cluster in ("east", "west"):
        with Scene(tmp_path / "archive", writer=cluster, cluster=cluster) as scene:
            scene.pod(cluster).start().prints(f"line of {cluster}").exit(1)
    with served(tmp_path, scene.root, "--cluster=east", *flags) as server:
        token = {"AFTERPOD_TOKEN": "token-of-admin"}
        shown = CliRunner().invoke(afterpod, ["logs", "--server", server.url], env=token).output
    assert ("line of east" in shown, "west" in shown) == (True, bool(flags))
