"""Kubeconfigs that kubectl accepts, and a server under load, against loopback stand-ins."""

import base64
import errno
import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from afterpod.runtime.errors import AfterpodError
from afterpod.sources.cluster.list_watch import PODS, Watch, updates
from afterpod.transport import kube_api
from afterpod.transport.http_pool import Tls, pool_for
from afterpod.transport.kube_api import Api, ApiError
from support.api_server import http_server, socks_proxy, write_kubeconfig
from support.credentials import make_certificate


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Its CA has no key usage, like that of an older cluster. Python 3.13 refuses it by default."""
    folder = tmp_path_factory.mktemp("pki")
    make_certificate(folder, "ca")
    make_certificate(folder, "other-ca")
    make_certificate(folder, "server", "ca")
    return folder


@pytest.fixture
def server(pki):
    with http_server(lambda _: (200, {}), pki / "server.crt") as running:
        yield running


@pytest.fixture
def kubeconfig(server, pki, tmp_path):
    def write(user=None, url=server.url, **cluster):
        cluster.setdefault("certificate_authority", pki / "ca.crt")
        return write_kubeconfig(tmp_path / "config", url, user, **cluster)

    return write


def ask(path):
    return Api(str(path), None).get("/version", {}, 10).strip()


def test_the_token_is_sent_to_a_server_with_an_older_ca(server, kubeconfig):
    assert ask(kubeconfig()) == b"{}"
    assert server.requests[0].headers["Authorization"] == "Bearer example-token"


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_the_servers_certificate_is_checked_unless_the_kubeconfig_says_not_to(kubeconfig, pki):
    for wrong in ({"certificate_authority": pki / "other-ca.crt"}, {"tls_server_name": "other"}):
        with pytest.raises(ApiError, match="certificate verify failed"):
            ask(kubeconfig(**wrong))
        assert ask(kubeconfig(**wrong, insecure_skip_tls_verify=True)) == b"{}"


def test_the_first_of_several_kubeconfigs_chooses_the_context(tmp_path):
    paths = [
        write_kubeconfig(tmp_path / name, f"http://127.0.0.1:1/{name}", namespace=name, name=name)
        for name in ("first", "second")
    ]
    api = Api(os.pathsep.join(map(str, paths)), None)
    assert (api.host, api.namespace) == ("http://127.0.0.1:1/first", "first")


@pytest.mark.parametrize(("seconds_left", "tokens"), [(200, "111"), (-1, "234")])
def test_an_exec_plugin_runs_again_only_when_its_token_has_expired(
    server, kubeconfig, tmp_path, seconds_left, tokens
):
    version = "client.authentication.k8s.io/v1"
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds_left))
    status = {"token": "%d", "expirationTimestamp": expiry}
    credential = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    script = f"echo >>{tmp_path}/runs; printf '{credential}' $(wc -l <{tmp_path}/runs)"
    plugin = {"apiVersion": version, "command": "sh", "args": ["-c", script]}
    api = Api(str(kubeconfig({"exec": plugin})), None)
    for _ in tokens:
        api.get("/version", {}, 10)
    sent = [request.headers["Authorization"] for request in server.requests]
    assert sent == [f"Bearer {token}" for token in tokens]


def test_impersonation_is_sent_as_kubectl_sends_it(server, kubeconfig):
    user = {
        "token": "example-token",
        "as": "zoë",
        "as-uid": "42",
        "as-groups": ["ml", "ops"],
        "as-user-extra": {"example.com/project": ["a", "b"]},
    }
    ask(kubeconfig(user))
    sent = [pair for pair in server.requests[0].headers.items() if "Impersonate" in pair[0]]
    assert [(name, value.encode("latin-1").decode()) for name, value in sent] == [
        ("Impersonate-User", "zoë"),
        ("Impersonate-Uid", "42"),
        ("Impersonate-Group", "ml"),
        ("Impersonate-Group", "ops"),
        ("Impersonate-Extra-example.com%2Fproject", "a"),
        ("Impersonate-Extra-example.com%2Fproject", "b"),
    ]


def test_a_socks5_proxy_carries_the_request_and_resolves_the_name(server, kubeconfig):
    with socks_proxy(server.server_port) as (port, names):
        url = f"https://localhost:{server.server_port}"
        assert ask(kubeconfig(url=url, proxy_url=f"socks5://127.0.0.1:{port}")) == b"{}"
    assert names == ["localhost"]


@pytest.mark.parametrize("proxy", ["ftp://me:hunter2@127.0.0.1:1", "http://me:hunter2@127.0.0.1:x"])
def test_an_unusable_proxy_is_named_without_its_password(kubeconfig, proxy):
    with pytest.raises(AfterpodError, match="the proxy's") as raised:
        ask(kubeconfig(proxy_url=proxy))
    assert "hunter2" not in str(raised.value)


def test_the_environments_proxy_is_chosen_as_kubectl_chooses_it(monkeypatch):
    """No request is made."""
    monkeypatch.setenv("https_proxy", "socks5://127.0.0.1:1")
    monkeypatch.setenv("http_proxy", "me:p%40ss@127.0.0.1:2")
    monkeypatch.setenv("no_proxy", "192.0.2.0/24,.internal.example")
    for direct in ("192.0.2.7", "api.internal.example", "127.0.0.1", "localhost"):
        assert type(pool_for(f"https://{direct}", Tls())).__name__ == "PoolManager"
    assert pool_for("https://api.example", Tls()).proxy_url == "socks5h://127.0.0.1:1"
    login = pool_for("http://api.example", Tls()).proxy_headers["proxy-authorization"]
    assert base64.b64decode(login.split()[1]) == b"me:p@ss"


# --- Retry-After ---


@pytest.fixture
def sleeps(monkeypatch):
    slept = []
    monkeypatch.setattr(kube_api.time, "sleep", slept.append)
    return slept


def test_a_paged_list_waits_as_told_and_continues_from_its_page(tmp_path, sleeps):
    def page(name, token=None):
        pod = {"metadata": {"name": name, "namespace": "ml", "uid": name}}
        return 200, {"metadata": {"resourceVersion": "7", "continue": token}, "items": [pod]}

    busy = [(429, {}, {"Retry-After": "3"}), (503, {}, {"Retry-After": "5"})]
    replies = iter([page("a", "next"), *busy, page("b")])
    with http_server(lambda _: next(replies)) as server:
        api = Api(str(write_kubeconfig(tmp_path / "config", server.url)), None)
        *pages, end = itertools.islice(updates(api, Watch(PODS), None, 10), 3)
    assert [request.fields.get("continue") for request in server.requests] == [None, *["next"] * 3]
    assert sleeps == [3, 5]
    assert [len(update.objects) for update in pages] == [1, 1]
    assert end.listed == {"a", "b"}


@pytest.mark.parametrize(
    ("status", "retry_after", "waits"),
    [(429, "1", [1] * 10), (500, "99999", [300] * 10), (429, "soon", []), (403, "1", [])],
)
def test_retries_are_limited(tmp_path, sleeps, status, retry_after, waits):
    reply = status, {"message": "not now"}, {"Retry-After": retry_after}
    with http_server(lambda _: reply) as server, pytest.raises(ApiError, match="not now") as raised:
        ask(write_kubeconfig(tmp_path / "config", server.url))
    assert (raised.value.status, sleeps, len(server.requests)) == (status, waits, len(waits) + 1)


# --- OIDC ---


def id_token(seconds):
    claims = json.dumps({"exp": time.time() + seconds}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c2ln"


@pytest.fixture
def issuer(pki):
    """Each refresh token works once. The client must name itself in the form, as a public one."""

    def answer(request):
        if request.path == "/.well-known/openid-configuration":
            return 200, {"token_endpoint": f"{provider.url}/token"}
        if request.fields.get("client_id") != "kubernetes":
            return 401, {"error": "invalid_client"}
        if request.fields["refresh_token"] != f"refresh-{provider.renewals}":
            return 400, {"error": "invalid_grant"}
        provider.renewals += 1
        provider.issued = provider.lifetime and id_token(provider.lifetime)
        return 200, {"id_token": provider.issued, "refresh_token": f"refresh-{provider.renewals}"}

    with http_server(answer, pki / "server.crt") as provider:
        provider.renewals, provider.lifetime = 0, 3600
        yield provider


@pytest.fixture
def oidc_kubeconfig(kubeconfig, issuer, pki):
    def write(**changed):
        config = {
            "idp-issuer-url": issuer.url,
            "idp-certificate-authority": str(pki / "ca.crt"),
            "client-id": "kubernetes",
            "id-token": id_token(-1),
            "refresh-token": "refresh-0",
        } | {key.replace("_", "-"): value for key, value in changed.items()}
        config = {key: value for key, value in config.items() if value}
        return kubeconfig({"auth-provider": {"name": "oidc", "config": config}})

    return write


def saved(path):
    return yaml.safe_load(path.read_text())["users"][0]["user"]["auth-provider"]["config"]


def test_renewed_tokens_are_saved_and_nothing_else_changes(server, issuer, oidc_kubeconfig):
    path = oidc_kubeconfig()
    other = "preferences:\n  expiry: 2030-01-02T03:04:05Z\n  note: é\n"
    path.write_text(other + yaml.safe_dump(json.loads(path.read_text())))
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    expected = saved(path)
    ask(link)
    assert saved(path) == expected | {"id-token": issuer.issued, "refresh-token": "refresh-1"}
    assert server.requests[0].headers["Authorization"] == f"Bearer {issuer.issued}"
    assert path.read_text().startswith(other)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


def test_a_token_is_renewed_again_when_it_expires(issuer, oidc_kubeconfig):
    issuer.lifetime = 5  # within the margin
    path = oidc_kubeconfig(id_token=None)
    ask(path)
    assert issuer.renewals == 2
    assert "refresh-2" in json.dumps(json.loads(path.read_text()))  # JSON is still JSON


def test_several_at_once_spend_the_refresh_token_once(issuer, oidc_kubeconfig):
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(ask, [oidc_kubeconfig()] * 4)) == {b"{}"}
    assert issuer.renewals == 1


def test_a_valid_token_leaves_the_file_alone(issuer, oidc_kubeconfig):
    path = oidc_kubeconfig(id_token=id_token(120))
    before = path.read_bytes()
    ask(path)
    assert (issuer.requests, path.read_bytes()) == ([], before)


def test_the_refresh_token_is_not_spent_if_its_successor_cannot_be_saved(
    issuer, oidc_kubeconfig, monkeypatch
):
    path, real_open = oidc_kubeconfig(), Path.open

    def read_only(self, mode="r", *args, **options):  # root could write whatever the mode
        if "+" in mode:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(self, mode, *args, **options)

    monkeypatch.setattr(Path, "open", read_only)
    with pytest.raises(AfterpodError, match=r"could not be saved \(Read-only file system\)"):
        ask(path)
    assert issuer.requests == []


def test_a_new_refresh_token_is_saved_even_without_an_id_token(issuer, oidc_kubeconfig):
    issuer.lifetime = None
    with pytest.raises(AfterpodError, match="sent no id_token"):
        ask(path := oidc_kubeconfig())
    assert saved(path)["refresh-token"] == "refresh-1"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"refresh_token": "spent-token"}, r"refused to renew its OIDC token \(invalid_grant\)"),
        ({"refresh_token": None}, "no refresh-token: log in again"),
        ({"idp_certificate_authority": None}, "certificate verify failed"),
    ],
)
def test_a_failed_renewal_names_its_cause(issuer, oidc_kubeconfig, changed, message):
    path = oidc_kubeconfig(**changed)
    before = path.read_bytes()
    with pytest.raises(AfterpodError, match=message) as raised:
        ask(path)
    assert "spent-token" not in str(raised.value)
    assert (issuer.renewals, path.read_bytes()) == (0, before)


@pytest.mark.parametrize("drops", [1, 2])
def test_a_review_is_sent_once_more_if_its_connection_is_dropped(tmp_path, drops):
    def answer(_):
        if len(running.requests) <= drops:
            raise ConnectionResetError
        return 201, {}

    with http_server(answer) as running:
        api = Api(str(write_kubeconfig(tmp_path / "config", running.url)), None)
        if drops == 1:
            assert api.ask("/reviews", "POST", b"{}") == b"{}\n"
        else:
            with pytest.raises(ApiError, match="no answer from"):
                api.ask("/reviews", "POST", b"{}")
        assert len(running.requests) == 2
