"""Two teams on the real cluster, asking through kube-apiserver and directly.

The roles, the certificate and the APIService are the chart's. The server runs on the node, with the
chart's service account, since tests/deploy/test_install.py alone builds the image.
"""

import base64
import json
import shlex
import ssl
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import urllib3

from support import manifests
from support.cluster import NODE, NODE_IP, signal_inside
from support.deploy import rendered, run
from support.product import AFTERPOD, environment, eventually
from support.serving import Server
from support.web_page import Ui, text_of

PORT = 18443
PLUGIN = [sys.executable, "-c", "from afterpod.cli.kubectl import main; main()"]


class ServerInside(Server):
    def send_signal(self, number):
        signal_inside(self.process, number)


def install_access(cluster, home, folder, stack):
    """Applies the chart without its pods, and points its Service at the node."""
    values = {"enabled": True, "apiService": {"enabled": True}, "tls": {"hosts": [NODE_IP]}}
    objects = rendered({"serve": values, "logs": "api"}, namespace=home)
    wanted = [
        each
        for each in objects
        if each["metadata"]["labels"].get("app.kubernetes.io/component") == "serve"
        or each["kind"] == "ServiceAccount"
    ]
    for each in wanted:
        if each["kind"] == "Service":
            del each["spec"]["selector"]
        for name, data in each.get("data", {}).items():
            (folder / name).write_bytes(base64.b64decode(data))
    subset = {"addresses": [{"ip": NODE_IP}], "ports": [{"name": "api", "port": PORT}]}
    metadata = {"name": "afterpod-api", "namespace": home}
    wanted.append(
        {"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [subset]}
    )
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": wanted})
    cluster.kubectl("create", "--validate=strict", "-f", "-", input=listed)
    delete = ["delete", "--wait=false", "--ignore-not-found", "-f", "-"]
    stack.callback(cluster.kubectl, *delete, input=listed)
    return cluster.kubeconfig(
        token=cluster.kubectl("create", "token", "afterpod", "-n", home).strip()
    )


@pytest.fixture
def site(cluster, tmp_path):
    with ExitStack() as stack:
        home, ours, theirs = (stack.enter_context(cluster.namespace()) for _ in range(3))
        archive = tmp_path / "archive"
        writer = stack.enter_context(
            cluster.daemon(archive, "--api-logs", "-n", ours, "-n", theirs)
        )
        for namespace, name in ((ours, "train"), (theirs, "train-secret")):
            pod = manifests.pod(name, f"echo 'ValueError: {name} has no column x'; sleep 1; exit 3")
            cluster.apply(namespace, manifests.job(pod))
        account = install_access(cluster, home, tmp_path, stack)
        flags = [f"--archive={archive}", f"--listen={NODE_IP}:{PORT}", f"--kubeconfig={account}"]
        flags += [f"--tls-cert={tmp_path}/tls.crt", f"--tls-key={tmp_path}/tls.key"]
        server = ServerInside(tmp_path, *flags, command=[*cluster.prefix, *AFTERPOD])
        stack.enter_context(server)
        cluster.kubectl("create", "serviceaccount", "ann", "-n", ours)
        binding = ["ann", "--clusterrole=view", f"--serviceaccount={ours}:ann", "-n", ours]
        cluster.kubectl("create", "rolebinding", *binding)
        token = cluster.kubectl("create", "token", "ann", "-n", ours).strip()
        (tmp_path / "token").write_text(token)
        kubeconfig = cluster.kubeconfig(token=token)
        cluster.kubectl(
            "config", "set-context", "test", f"--namespace={ours}", f"--kubeconfig={kubeconfig}"
        )
        eventually(lambda: len(writer.records(kind="seal")) == 2, 180, "both logs")
        eventually(lambda: len(writer.records(kind="end")) == 2, 60, "both endings")
        cluster.delete(ours, "job/train", "--cascade=foreground")
        available = ["apiservice/v1.archive.afterpod", "--for=condition=Available", "--timeout=2m"]
        cluster.kubectl("wait", *available)
        direct = ["--server", server.url, "--token-file", tmp_path / "token"]
        yield SimpleNamespace(
            ours=ours,
            theirs=theirs,
            server=server,
            kubeconfig=kubeconfig,
            token=token,
            ca=tmp_path / "ca.crt",
            ways={
                "kubectl": (PLUGIN, ["--kubeconfig", kubeconfig]),
                "direct": (AFTERPOD, [*direct, "--server-ca", tmp_path / "ca.crt"]),
            },
        )


def command(cluster, site, way, *words):
    program, flags = site.ways[way]
    return [*cluster.prefix, *program, *words, *map(str, flags)]


def test_a_team_reads_its_own_pods_and_nothing_else_by_both_ways(cluster, site):
    def ask(way, *words, code=0):
        done = run(*command(cluster, site, way, *words), env=environment(), check=False)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    for way in site.ways:
        why = json.loads(ask(way, "why", "job/train", "-o", "json"))
        assert (why["cause"], why["pods"][0]["logs"]) == ("error", "complete")
        assert why["diagnosis"]["line"] == "ValueError: train has no column x"
        assert "pods/log" in ask(way, "why", "job/train-secret", "-n", site.theirs, code=1)
        answers = ask(way, "why", f"node/{NODE}", "--all") + ask(way, "logs")
        answers += ask(way, "why", "job/train-secre", code=1)
        assert "ValueError: train has no column x" in answers
        assert "train-secret" not in answers
        assert site.theirs not in answers
    assert "train-secret" in run(*cluster.prefix, *PLUGIN, "ls", env=environment()).stdout

    as_ann = [*cluster.prefix, "kubectl", f"--kubeconfig={site.kubeconfig}", "get", "archivedpods"]
    heading, row = map(str.split, run(*as_ann).stdout.splitlines())
    assert dict(zip(heading, row, strict=True))["CAUSE"] == "error"
    assert "Forbidden" in run(*as_ann, "-n", site.theirs, check=False).stderr
    users = {read["user"] for read in site.server.reads() if read["code"] == 200}
    assert users == {f"system:serviceaccount:{site.ours}:ann", "admin"}

    check_the_web_page(cluster, site)
    check_unknown_callers(cluster, site)
    check_that_removing_the_right_ends_streams_too(cluster, site, ask)


def check_the_web_page(cluster, site):
    """It runs outside the cluster's network, and its kubectl inside."""
    folder = site.ca.parent
    inside = shlex.join(map(str, [*cluster.prefix, "kubectl"]))
    (folder / "kubectl").write_text(f'#!/bin/sh\nPATH="${{PATH#*:}}" exec {inside} "$@"\n')
    (folder / "kubectl").chmod(0o755)
    path = {"PATH": f"{folder}:{environment()['PATH']}"}
    with Ui(folder, "--kubeconfig", site.kubeconfig, command=PLUGIN, env=path) as ui:
        for page in ("/", "/why?target=job/train", "/logs?target=job/train"):
            response = ui.get(page)
            assert "ValueError: train has no column x" in text_of(response)
            assert site.theirs.encode() not in response.data
        assert ui.get(f"/?namespace={site.theirs}").status == 403


def check_unknown_callers(cluster, site):
    def status(headers, certificate=None):
        context = ssl.create_default_context(cafile=site.ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if certificate:
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        url = f"{site.server.url}/apis/archive.afterpod/v1/namespaces/{site.theirs}/archivedpods"
        with cluster.network(), urllib3.PoolManager(ssl_context=context) as pool:
            return pool.request("GET", url, headers=headers, retries=False).status

    forged = {"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}
    assert status({}) == status({"Authorization": "Bearer wrong"}) == status(forged) == 401
    assert status({"Authorization": f"Bearer {site.token}"}) == 403
    assert status(forged, cluster.ca.with_name("front-proxy.crt")) == 200
    with pytest.raises(urllib3.exceptions.HTTPError):  # every node has one from the cluster's CA
        status(forged, cluster.ca.with_name("kubelet.crt"))


def check_that_removing_the_right_ends_streams_too(cluster, site, ask):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        followers = []
        for way in site.ways:
            argv = command(cluster, site, way, "logs", "-f", "job/train", "--no-prefix")
            followers.append(
                stack.enter_context(subprocess.Popen(argv, env=environment(), **pipes))
            )
            stack.callback(signal_inside, followers[-1], 15)
            assert followers[-1].stdout.readline() == "ValueError: train has no column x\n"
        cluster.delete(site.ours, "rolebinding/ann")
        eventually(lambda: all(each.poll() for each in followers), 60, "the streams to end")
        assert all("`pods/log`" in each.stderr.read() for each in followers)
    for way in site.ways:
        assert "pods/log" in ask(way, "ls", "-n", site.ours, code=1)
