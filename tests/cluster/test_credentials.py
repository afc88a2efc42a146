"""The ways of proving who we are to the API server, and what is said when it refuses."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import manifests
from support.product import eventually

ACCOUNT_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def sees_a_new_pod(cluster, namespace, daemon, name):
    [uid] = cluster.apply(namespace, manifests.unschedulable_pod(name))
    return eventually(lambda: daemon.records(namespace, kind="pod", uid=uid), 60, name)


@pytest.fixture
def token_file(cluster, tmp_path):
    """Also appears where a pod would find it, in the cluster's private /var/run."""
    folder = tmp_path / "account"
    folder.mkdir()
    shutil.copy(cluster.ca, folder)
    cluster.run("mkdir", "-p", ACCOUNT_FOLDER.parent)
    cluster.run("ln", "-s", folder, ACCOUNT_FOLDER)
    yield folder / "token"
    cluster.run("rm", ACCOUNT_FOLDER)


@pytest.fixture(params=["tokenFile", "exec plugin", "in-cluster"])
def credentials(request, cluster, api_proxy, token_file):
    """Variables that make afterpod use the token in `token_file`, through the proxy."""
    server = f"https://127.0.0.1:{api_proxy.port}"
    if request.param == "tokenFile":
        return {"KUBECONFIG": cluster.kubeconfig(server, tokenFile=token_file)}
    if request.param == "exec plugin":
        version = "client.authentication.k8s.io/v1"
        reply = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "%s"}}
        plugin = {
            "apiVersion": version,
            "interactiveMode": "Never",
            "command": "sh",
            "args": ["-c", f"printf '{json.dumps(reply)}' $(cat {token_file})"],
        }
        return {"KUBECONFIG": cluster.kubeconfig(server, exec=plugin)}
    return {
        "KUBECONFIG": "",
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": api_proxy.port,
    }


def test_a_token_that_is_no_longer_taken_is_read_again(
    cluster, namespace, credentials, token_file, tmp_path
):
    token_file.write_text("expired")
    with cluster.daemon(tmp_path / "archive", "-n", namespace, env=credentials) as daemon:
        assert "does not accept the credentials" in daemon.log
        token = cluster.token(namespace, cluster_wide=False)
        token_file.write_text(token)
        assert sees_a_new_pod(cluster, namespace, daemon, "train")
    assert token not in daemon.log


@pytest.mark.parametrize("credentials", ["tokenFile", "in-cluster"], indirect=True)
def test_a_rotated_token_is_used_from_the_next_connection(
    cluster, namespace, credentials, api_proxy, token_file, tmp_path
):
    token_file.write_text(cluster.token(namespace, cluster_wide=False))
    with cluster.daemon(tmp_path / "archive", "-n", namespace, env=credentials) as daemon:
        assert sees_a_new_pod(cluster, namespace, daemon, "before")
        cluster.delete(namespace, "rolebindings", "--all")
        token_file.write_text(cluster.token(namespace, cluster_wide=False))
        api_proxy.cut()
        assert sees_a_new_pod(cluster, namespace, daemon, "after")


def test_a_missing_permission_is_named_and_the_rest_is_still_watched(cluster, namespace, tmp_path):
    rules = [manifests.rule("pods"), manifests.rule("events", verbs="get list")]
    config = cluster.kubeconfig(token=cluster.token(namespace, rules))
    with cluster.daemon(tmp_path / "archive", "--kubeconfig", config) as daemon:
        assert "grant the verb `list` on the resource `jobs`" in daemon.log
        eventually(lambda: "grant the verb `watch` on the resource `events`" in daemon.log)
        assert sees_a_new_pod(cluster, namespace, daemon, "train")


def test_impersonation_takes_the_rights_of_the_other_user(cluster, namespace, tmp_path):
    rule = manifests.rule("users groups", verbs="impersonate")
    more = rule | {"apiGroups": ["authentication.k8s.io"], "resources": ["uids", "userextras/a/b"]}
    user = {"token": cluster.token(namespace, [rule, more]), "as": "alice", "as-uid": "42"}
    user |= {"as-groups": ["visitors", "ml"], "as-user-extra": {"a/b": ["c"]}}
    binding = ["rolebinding", "ml", "--clusterrole=view", "--group=ml"]
    cluster.kubectl("create", *binding, "-n", namespace)
    flags = ["-n", namespace, "-n", "default", "--kubeconfig", cluster.kubeconfig(**user)]
    with cluster.daemon(tmp_path / "archive", *flags) as daemon:
        assert 'User "alice" cannot list resource "pods"' in daemon.log
        assert sees_a_new_pod(cluster, namespace, daemon, "train")


def test_api_logs_is_not_ready_until_it_may_read_them(cluster, namespace, tmp_path):
    path = cluster.kubeconfig(token=cluster.token(namespace, cluster_wide=False))
    config = json.loads(path.read_text())
    config["contexts"][0]["context"]["namespace"] = namespace
    path.write_text(json.dumps(config))
    flags = ["--api-logs", "--kubeconfig", path]
    everywhere = cluster.daemon(tmp_path / "everywhere", *flags)
    here = cluster.daemon(tmp_path / "here", *flags, "-n", namespace)
    with ExitStack() as stack:
        for daemon in (everywhere, here):
            stack.push(daemon.start(until="waiting for access"))
        assert f"pass -n {namespace}" in everywhere.log
        assert "allow the verb get on the resource pods/log" in here.log
        assert "ready" not in here.log
        group = f"--group=system:serviceaccounts:{namespace}"
        cluster.kubectl("create", "rolebinding", "v", "--clusterrole=view", group, "-n", namespace)
        eventually(lambda: "afterpod: ready" in here.log)
        assert "ready" not in everywhere.log
