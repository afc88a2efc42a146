"""The chart with its default values, as teams use it and as admins break it.

The tests share one release, and take it through its life in their order.
"""

import base64
import csv
import json
import shlex
import ssl
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import urllib3
from playwright.sync_api import expect, sync_playwright

from support import manifests
from support.cluster import NODE, NODE_IP, signal_inside
from support.credentials import make_certificate
from support.deploy import run
from support.notified import webhook
from support.product import AFTERPOD, environment, eventually
from support.release import (
    API_SERVICE,
    Release,
    a_job_is_watched,
    a_namespace_is_deleted,
    is_registered,
    local_volume,
    wait_for_the_api,
)
from support.scenes import program
from support.service import ingress_on_loopback, ready_endpoints, service_on_node
from support.web_page import Ui, line, press, text_of

DIRECT = f"https://{NODE_IP}:18443"
ERROR = "ValueError: train has no column x"
MISSING_IMAGE = "--set=image.tag=missing"
PAGE = "https://afterpod.test/archive"
# The Ingress, and what the test cluster needs for lack of DNS.
VALUES = {
    "ingress": {"host": "afterpod.test", "path": "/archive"},
    "archiver": {"host": NODE_IP},
    "serve": {"tls": {"hosts": [NODE_IP]}},
}


@pytest.fixture(scope="module")
def release(cluster, image, tmp_path_factory):
    """It is not yet installed."""
    cluster.kubectl("create", "namespace", "home")
    made = Release(cluster, tmp_path_factory.mktemp("default"), VALUES, "home")
    with (
        service_on_node(cluster, "home", "afterpod", 24224),
        service_on_node(cluster, "home", "afterpod-api", 18443),
    ):
        yield made
    made.tell_all()
    cluster.kubectl("delete", "namespace", "home", "--ignore-not-found", "--wait=false")
    labels = "-l=app.kubernetes.io/name=afterpod"
    cluster.kubectl("delete", "clusterroles,clusterrolebindings,rolebindings", "-A", labels)


@pytest.fixture(scope="module")
def teams(cluster, release):
    """Ann has `view` in `ours` and a token. Bob has `edit` in `theirs` and a certificate."""
    with cluster.namespace() as ours, cluster.namespace() as theirs:
        cluster.kubectl("create", "serviceaccount", "ann", "-n", ours)
        binding = ["ann", "--clusterrole=view", f"--serviceaccount={ours}:ann", "-n", ours]
        cluster.kubectl("create", "rolebinding", *binding)
        binding = ["bob", "--clusterrole=edit", "--group=vision", "-n", theirs]
        cluster.kubectl("create", "rolebinding", *binding)
        token = cluster.kubectl("create", "token", "ann", "-n", ours).strip()
        (release.folder / "token").write_text(token)
        ann = cluster.kubeconfig(token=token)
        bob = cluster.kubeconfig(**certificate_of(cluster, release.folder, "/O=vision/CN=bob"))
        for user, own in ((ann, ours), (bob, theirs)):
            context = ["test", f"--namespace={own}", f"--kubeconfig={user}"]
            cluster.kubectl("config", "set-context", *context)
        yield SimpleNamespace(ours=ours, theirs=theirs, ann=ann, bob=bob, token=token)


def certificate_of(cluster, folder, subject):
    certificate, key = folder / "user.crt", folder / "user.key"
    new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    signer = ["-CA", cluster.ca, "-CAkey", cluster.ca.with_suffix(".key")]
    run(*new.split(), *signer, "-subj", subject, "-out", certificate, "-keyout", key)
    return {"client-certificate": certificate, "client-key": key}


def doctor_says(cluster, release, text):
    def says():
        command = release.command("doctor", user=cluster.admin_kubeconfig)
        report = run(*command, env=release.env, check=False).stdout
        return text in report and report

    return eventually(says, 120, text)


def test_a_first_install_with_a_missing_image_blocks_no_deletion(cluster, release):
    release.install(MISSING_IMAGE)
    with a_namespace_is_deleted(cluster):
        report = doctor_says(cluster, release, "ErrImageNeverPull in keys")
    assert "Fix: push the image" in report
    assert not is_registered(cluster)


def test_an_unbound_claim_blocks_no_deletion(cluster, release, teams):
    release.install()
    wait_for_the_api(cluster)
    with a_namespace_is_deleted(cluster):
        assert "archiver is restarting" in release.ask("ls", user=teams.ann, code=1).stderr
        report = doctor_says(cluster, release, "no storage class is set")
    assert "unbound immediate PersistentVolumeClaims" in report
    assert "Fix: set storage.storageClass" in report


@pytest.fixture(scope="module")
def hooks(cluster, release, teams):
    """The admin's destination `vision` is for Bob's namespace. `unlisted` is nobody's."""
    with ExitStack() as stack:
        with cluster.network():
            vision, unlisted = (stack.enter_context(webhook(host=NODE_IP)) for _ in range(2))
        urls = f"--from-literal=urls=vision@{teams.theirs}={vision.url}"
        cluster.kubectl("create", "secret", "generic", "hooks", urls, "-n", release.namespace)
        release.values["notify"] = {"existingSecret": "hooks"}
        yield SimpleNamespace(vision=vision, unlisted=unlisted)


@pytest.fixture(scope="module")
def site(cluster, release, teams, hooks):
    """The release works, and each team has a failed Job that is deleted."""
    release.install()
    local_volume(cluster, release.folder / "archive", release.namespace, "ReadWriteOnce")
    release.hurry_node_readers()
    wait_for_the_api(cluster)
    release.wait_until_rolled_out()
    jobs = {teams.ours: "train", teams.theirs: "train-secret"}
    for namespace, name in jobs.items():
        script = f"echo 'ValueError: {name} has no column x'; sleep 1; exit 3"
        chosen = f"vision,{hooks.unlisted.url}"
        metadata = {"annotations": {"afterpod/keep-spec": "true", "afterpod/notify": chosen}}
        pod = manifests.pod(name, script, labels={"run": "7"}, metadata=metadata)
        cluster.apply(namespace, manifests.job(pod))
    for namespace, name in jobs.items():
        release.wait_until_archived(f"job/{name}", namespace, cluster.admin_kubeconfig)
        cluster.delete(namespace, f"job/{name}", "--cascade=foreground")
    secret = cluster.get(release.namespace, "secret", "afterpod-api-tls")
    teams.ca = release.folder / "ca.crt"
    teams.ca.write_bytes(base64.b64decode(secret["data"]["ca.crt"]))
    teams.direct = ["--server", DIRECT, "--token-file", release.folder / "token"]
    teams.direct += ["--server-ca", teams.ca]
    return teams


def plain(cluster, user, *words):
    """Plain `afterpod`, on a machine that has this kubeconfig and no archive."""
    return list(map(str, [*cluster.prefix, "env", f"KUBECONFIG={user}", *AFTERPOD, *words]))


def test_each_team_reads_its_own_pods_and_nothing_else(cluster, release, site):
    def ask(user, *words, code=0):
        done = run(*plain(cluster, user, *words), env=environment(), check=False, cwd="/tmp")
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    for flags in ([], site.direct):
        why = json.loads(ask(site.ann, "why", "job/train", "-o", "json", *flags))
        assert (why["diagnosis"]["line"], why["pods"][0]["logs"]) == (ERROR, "complete")
        assert "pods/log" in ask(site.ann, "ls", "-n", site.theirs, *flags, code=1)
    answers = ask(site.ann, "why", f"node/{NODE}", "--all") + ask(site.ann, "logs")
    answers += ask(site.ann, "why", "job/train-secre", code=1)
    assert ERROR in answers
    assert "train-secret" not in answers
    assert site.theirs not in answers
    assert "train-secret has no" in release.ask("why", "job/train-secret", user=site.bob).stdout
    assert "pods/log" in release.ask("ls", "-n", site.ours, user=site.bob, code=1).stderr
    assert ERROR in release.ask("spec", "job", "train", user=site.ann).stdout
    listed = release.ask("ls", "-A", "-o=json", user=site.ann).stdout
    assert json.loads(listed)["namespace"] == site.ours

    (row,) = csv.DictReader(ask(site.ann, "report", "--by=label:run", "-o=csv").splitlines())
    assert (row["key"], row["runs"], row["failed"], row["top_error"]) == ("7", "1", "1", ERROR)

    as_ann = [f"--kubeconfig={site.ann}"]
    heading, row = map(str.split, cluster.kubectl(*as_ann, "get", "archivedpods").splitlines())
    assert dict(zip(heading, row, strict=True))["CAUSE"] == "error"
    assert "run=7" in cluster.kubectl(*as_ann, "describe", "archivedpod", row[0])
    reads = cluster.kubectl("logs", "-n", release.namespace, "deploy/afterpod", "-c", "serve")
    assert '"user":"bob","code":200' in reads


def test_a_team_reads_its_deleted_namespace_and_the_names_next_owner_does_not(
    cluster, release, site
):
    def run_pod(name):
        eventually(lambda: cluster.get("pr-1", "serviceaccounts")["items"], 120, "its account")
        cluster.apply("pr-1", manifests.pod(name, f"echo ValueError: in {name}; exit 1"))
        until = ["--for=archived", "--timeout=3m"]
        release.ask("wait", name, "-n", "pr-1", *until, user=cluster.admin_kubeconfig)

    cluster.kubectl("create", "namespace", "pr-1")
    cluster.kubectl("annotate", "namespace", "pr-1", f"afterpod/readers-from={site.theirs}")
    run_pod("checks")
    cluster.kubectl("delete", "namespace", "pr-1")
    cluster.kubectl("create", "namespace", "pr-1")
    binding = ["ann", "--clusterrole=view", f"--serviceaccount={site.ours}:ann", "-n", "pr-1"]
    cluster.kubectl("create", "rolebinding", *binding)
    run_pod("successor")
    for user, own in ((site.bob, "checks"), (site.ann, "successor")):
        lines = release.ask("logs", "-n", "pr-1", "--no-prefix", user=user).stdout
        assert lines == f"ValueError: in {own}\n"
    assert "checks" in release.ask("ls", "-A", user=site.bob).stdout
    cluster.kubectl("delete", "namespace", "pr-1", "--wait=false")


def test_the_local_page_reads_the_cluster(cluster, release, site):
    """It runs outside the cluster's network, and its kubectl inside."""
    folder = release.folder / "outside"
    folder.mkdir()
    inside = shlex.join(map(str, [*cluster.prefix, "kubectl"]))
    (folder / "kubectl").write_text(f'#!/bin/sh\nPATH="${{PATH#*:}}" exec {inside} "$@"\n')
    (folder / "kubectl").chmod(0o755)
    path = {"PATH": f"{folder}:{environment()['PATH']}"}
    flags = ["--kubeconfig", site.ann, "--listen=127.0.0.1:0"]
    with Ui(folder, *flags, command=[release.folder / "kubectl-afterpod"], env=path) as ui:
        assert ERROR in text_of(ui.get("/logs?target=job/train"))
        assert ui.get(f"/?namespace={site.theirs}").status == 403


def test_identity_headers_count_only_from_kube_apiserver(cluster, release, site):
    def get(url, headers=(), certificate=None):
        context = ssl.create_default_context(cafile=site.ca)
        if certificate:
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        options = {"server_hostname": NODE_IP} if url.startswith("https") else {}
        with cluster.network(), urllib3.PoolManager(ssl_context=context, **options) as pool:
            return pool.request("GET", url, headers=dict(headers), retries=False)

    path = f"/apis/archive.afterpod/v1/namespaces/{site.theirs}/archivedpods"
    archiver, _ = next(ready_endpoints(cluster, release.namespace, "afterpod"))
    admin = {"X-Remote-User": "admin", "X-Remote-Group": "system:masters"}
    for server in (DIRECT, f"https://{archiver}:10250"):
        assert get(server + path).status == get(server + path, admin).status == 401
        with pytest.raises(urllib3.exceptions.HTTPError):  # every node has one from this CA
            get(server + path, admin, cluster.ca.with_name("kubelet.crt"))
    assert get(DIRECT + path, {"Authorization": f"Bearer {site.token}", **admin}).status == 403
    assert get(DIRECT + path, admin, cluster.ca.with_name("front-proxy.crt")).status == 200

    def metrics():
        text = get(f"http://{archiver}:9464/metrics").data.decode()
        return 'blame="workload",cause="error",retryable=' in text and text

    assert site.ours not in eventually(metrics, 60)


@pytest.fixture(scope="module")
def visitor(cluster, release, site):
    """Opens a browser profile, in which the Ingress's host leads to the Service that it names."""
    (rule,) = cluster.get(release.namespace, "ingress", "afterpod")["spec"]["rules"]
    service = rule["http"]["paths"][0]["backend"]["service"]["name"]
    make_certificate(release.folder, "ingress")
    certificate = release.folder / "ingress.crt"
    with (
        ingress_on_loopback(cluster, release.namespace, service, certificate) as port,
        sync_playwright() as playwright,
    ):
        flags = ["--no-proxy-server", f"--host-resolver-rules=MAP {rule['host']} 127.0.0.1:{port}"]
        with playwright.chromium.launch(executable_path=program("chromium"), args=flags) as browser:

            def open_profile(**options):
                profile = browser.new_context(ignore_https_errors=True, **options)
                profile.set_default_timeout(90_000)
                return profile

            expect.set_options(timeout=90_000)
            yield open_profile


def signed_in(release, profile, user):
    page, link = profile.new_page(), release.ask("ui", user=user).stdout.strip()
    page.goto(link)
    page.wait_for_url(f"{PAGE}/")
    return page, link


def test_a_link_to_the_shared_page_shows_each_visitor_what_they_may_read(release, site, visitor):
    anns, used_link = signed_in(release, visitor(), site.ann)
    complaints = []
    anns.on("console", lambda message: complaints.append(message.text))
    expect(anns.locator("main")).to_contain_text(ERROR)
    assert site.theirs not in anns.content()
    anns.get_by_role("link", name=ERROR).click()
    anns.get_by_role("link", name="Open the log at the error").click()
    expect(anns.locator("#log")).to_contain_text(ERROR)
    pasted = anns.url
    assert pasted.startswith(f"{PAGE}/logs?")
    assert not complaints

    bobs = visitor(extra_http_headers={"X-Remote-User": "admin"}).new_page()
    bobs.goto(used_link)
    expect(bobs.get_by_text("already used")).to_be_visible()
    assert bobs.goto(pasted).status == 401
    own, _ = signed_in(release, bobs.context, site.bob)
    expect(own.locator("main")).to_contain_text("train-secret has no column")
    expect(bobs.locator("main")).to_contain_text("You may not read this")  # it reloaded by itself
    assert ERROR not in bobs.content()

    cookies = own.context.cookies()
    own.get_by_role("button", name="Sign out").click()
    expect(own.get_by_role("heading", name="Sign in")).to_be_visible()
    own.context.add_cookies(cookies)
    assert own.goto(PAGE).status == 401

    behind_a_proxy = visitor(extra_http_headers={"Authorization": f"Bearer {site.token}"})
    assert behind_a_proxy.new_page().goto(pasted).status == 200


def test_a_notification_goes_where_the_team_may_choose_and_links_to_the_run(
    release, site, hooks, visitor
):
    told = eventually(lambda: hooks.vision.messages, 120, "a notification")[0]
    assert told["title"] == f"job/train-secret failed in {site.theirs}: error (blame: workload)"
    page, _ = signed_in(release, visitor(), site.bob)
    page.goto(told["message"].split()[-1])
    assert page.title().startswith("job/train-secret: error")
    page.goto(f"{PAGE}/report?by=namespace")
    expect(page.locator(".over-time rect").first).to_be_visible()
    expect(page.locator("#totals")).to_contain_text(site.theirs)
    assert site.ours not in page.content()
    page.context.close()
    assert {each["title"] for each in hooks.vision.messages} == {told["title"]}
    assert not hooks.unlisted.requests


def test_the_shared_page_scrolls_follows_and_downloads_a_live_log(cluster, release, site, visitor):
    script = "trap 'echo stopping; exit 3' TERM; seq 1200; sleep 600 & wait"
    cluster.apply(site.theirs, manifests.pod("counter", script))
    page, _ = signed_in(release, visitor(), site.bob)
    log = f"{PAGE}/logs?target=counter&namespace={site.theirs}"
    eventually(lambda: page.goto(log).ok and line(page, "1200").count(), 120, "the pod's lines")
    for number in ("201", "1"):
        page.evaluate("document.getElementById('earlier').scrollIntoView()")
        expect(line(page, number)).to_be_attached()
    numbers = [str(n) for n in range(1, 1201)]
    assert page.locator("#log .text").all_text_contents() == numbers

    press(page, "f")
    expect(page.locator("h1 .badge")).to_have_text("unfinished")
    cluster.delete(site.theirs, "pod/counter")
    expect(line(page, "stopping")).to_be_in_viewport()
    expect(page.locator("h1 .badge")).to_have_text("deleted")
    with page.expect_download() as started:
        page.keyboard.press("d")
    assert started.value.path().read_text().splitlines() == [*numbers, "stopping"]
    page.goto(f"{PAGE}/search?q=no+column")
    expect(page.locator("#hits .text")).to_have_text(["ValueError: train-secret has no column x"])
    page.context.close()


def test_a_removed_binding_ends_streams_and_sessions_too(cluster, release, site, visitor):
    page, _ = signed_in(release, visitor(), site.ann)
    page.goto(f"{PAGE}/logs?target=job/train&namespace={site.ours}&follow=1")
    expect(page.locator("#log")).to_contain_text(ERROR)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        followers = []
        for flags in ([], site.direct):
            argv = plain(cluster, site.ann, "logs", "-f", "job/train", "--no-prefix", *flags)
            follower = subprocess.Popen(argv, env=environment(), cwd="/tmp", **pipes)
            followers.append(stack.enter_context(follower))
            stack.callback(signal_inside, follower, 15)
            assert follower.stdout.readline() == f"{ERROR}\n"
        cluster.delete(site.ours, "rolebinding/ann")
        eventually(lambda: all(each.poll() for each in followers), 60, "the streams to end")
        for each in followers:
            assert "`pods/log`" in each.stderr.read()
    expect(page.locator("#status")).to_contain_text("Following has stopped")
    assert page.reload().status == 403
    page.context.close()


def test_an_upgrade_to_a_missing_image_blocks_no_deletion_and_ends_no_wait(
    cluster, release, site, visitor
):
    def repair():
        release.values["podLabels"] = {"upgraded": "indeed"}  # which replaces the fronts too
        release.values["ingress"] = {**VALUES["ingress"], "sessionTime": "5s"}
        release.install()

    with a_job_is_watched(cluster, site.theirs, [release], user=site.bob):
        release.install(MISSING_IMAGE)
        eventually(lambda: not any(ready_endpoints(cluster, release.namespace, "afterpod")), 120)
        with visitor() as profile:
            page = profile.new_page()
            eventually(lambda: page.goto(PAGE).status == 503, 120, "the front's own page")
            assert "archiver is restarting" in page.inner_text("body")
        with cluster.namespace() as unseen:
            cluster.kubectl("annotate", "namespace", unseen, f"afterpod/readers-from={site.theirs}")
            cluster.churn(unseen, [manifests.pod("checks", "echo in the outage")])
        said = release.ask("wait", "job/steady", "--timeout=1s", user=site.bob, code=3).stderr
        assert "could not reconnect" in said
        assert "archiver is restarting" in said
        assert "serve.enabled" not in said
        cluster.kubectl("wait", "--for=delete", f"namespace/{unseen}", "--timeout=120s")
        assert is_registered(cluster)
        release.replace_pods(repair)
    logs = release.command("logs", "-n", unseen, "--no-prefix", user=site.bob)
    lines = eventually(lambda: run(*logs, env=release.env, check=False).stdout, 120, "its lines")
    assert lines == "in the outage\n"


def test_a_session_expires_even_if_the_browser_keeps_its_cookie(release, site, visitor):
    def sign_in():
        """Again, if it expires before the first page."""
        code = release.ask("ui", user=site.bob).stdout.strip().rpartition("=")[2]
        post = "code => fetch('sign-in', {method: 'POST', headers: {'X-Afterpod-Code': code}})"
        page.evaluate(post, code)
        profile.add_cookies([{**cookie, "expires": -1} for cookie in profile.cookies()])
        return page.reload().ok

    with visitor() as profile:
        page = profile.new_page()
        assert page.goto(f"{PAGE}/").status == 401
        eventually(sign_in, 180, "a session")
        eventually(lambda: page.reload().status == 401, 120, "its end")
        assert profile.cookies()


def test_when_all_fronts_die_at_once_a_deletion_finishes_once_one_is_back(cluster, release, site):
    def fronts():
        pods = cluster.get(release.namespace, "pods", "-l=app.kubernetes.io/component=front")
        return [pod["status"]["containerStatuses"][0] for pod in pods["items"]]

    with cluster.paused("kubelet"):  # or one could be back before the other is dead
        for front in fronts():
            task = front["containerID"].removeprefix("containerd://")
            cluster.run("ctr", "-n", "k8s.io", "tasks", "kill", "--signal=KILL", task)
        discovery = ["get", "--raw", "/apis/archive.afterpod/v1"]
        eventually(lambda: not cluster.kubectl(*discovery, check=False), 60, "the API to fail")
        assert is_registered(cluster)
    with a_namespace_is_deleted(cluster):
        eventually(lambda: all(each["restartCount"] and each["ready"] for each in fronts()), 180)
        ls = release.command("ls", user=site.bob)
        eventually(lambda: "train-secret" in run(*ls, env=release.env, check=False).stdout, 180)


def test_an_api_that_kube_apiserver_cannot_use_is_withdrawn_and_tried_again(cluster, site):
    wrong = {"spec": {"caBundle": base64.b64encode(cluster.ca.read_bytes()).decode()}}
    cluster.kubectl("patch", API_SERVICE, "--type=merge", "-p", json.dumps(wrong))
    eventually(lambda: not is_registered(cluster), 60, "the withdrawal")
    with a_namespace_is_deleted(cluster):
        wait_for_the_api(cluster)


def test_the_last_front_to_stop_withdraws_the_api(cluster, release, site):
    scale = ["scale", "deploy/afterpod-front", "-n", release.namespace]
    cluster.kubectl(*scale, "--replicas=0")
    eventually(lambda: not is_registered(cluster), 60, "the withdrawal")
    release.install("--force-conflicts")
    wait_for_the_api(cluster)


def test_its_own_namespace_can_be_deleted(cluster, release, site):
    cluster.kubectl("delete", "namespace", release.namespace, "--wait=false")
    with a_namespace_is_deleted(cluster):
        gone = ["--for=delete", f"namespace/{release.namespace}", "--timeout=180s"]
        cluster.kubectl("wait", *gone)
    assert not is_registered(cluster)
