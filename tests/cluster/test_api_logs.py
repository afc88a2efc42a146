"""`run --api-logs` against a real API server and kubelet."""

from contextlib import ExitStack

import pytest

from support import manifests
from support.cluster import API_IP
from support.manifests import container, pod, rule
from support.product import eventually, matching
from support.proxy import Proxy
from support.together import together

LOG_RULES = [
    rule("pods events", "list watch"),
    rule("jobs", "list watch", "batch"),
    rule("pods/log", "get"),
]
# Numbered lines on both streams, until the test says stop.
COUNT = "until [ -e /tmp/stop ]; do echo $((i+=1)); echo e$i >&2; sleep 0.05; done; echo of $i"


def messages(daemon, **wanted):
    return [record["message"] for record in daemon.records(kind="log", **wanted)]


def closing(daemon, **wanted):
    """The seal of a run, or the gap that says why it has none."""

    def found():
        return daemon.records(kind="seal", **wanted) + daemon.records(kind="gap", **wanted)

    return eventually(found, 120, f"a seal or a gap for {wanted}")[0]


def signal(cluster, namespace, name, file="stop"):
    cluster.kubectl("exec", "-n", namespace, name, "--", "touch", f"/tmp/{file}", check=False)


def assert_counted_once(lines):
    total = int(next(line for line in lines if line.startswith("of "))[3:])
    numbers = list(map(str, range(1, total + 1)))
    assert [line for line in lines if line.isdecimal()] == numbers
    assert [line[1:] for line in lines if line.startswith("e")] == numbers


def init_containers_and_restarts_are_read_and_sealed(cluster, namespace, folder):
    script = r"[ -e /v/ran ] && { printf 'again \377'; exit; }; touch /v/ran; echo first; exit 3"
    kubeconfig = cluster.kubeconfig(token=cluster.token(namespace, LOG_RULES, cluster_wide=False))
    options = "--api-logs", "-n", namespace, "--kubeconfig", kubeconfig
    with cluster.daemon(folder / "archive", *options) as daemon:
        manifest = pod(
            "train",
            restartPolicy="OnFailure",
            initContainers=[container("echo fetching", "fetch"), container("true", "silent")],
            containers=[container(script, volumeMounts=[{"name": "v", "mountPath": "/v"}])],
            volumes=[{"name": "v", "emptyDir": {}}],
        )
        [uid] = cluster.apply(namespace, manifest)
        runs = {
            ("fetch", 0): ["fetching"],
            ("silent", 0): [],
            ("main", 0): ["first"],
            ("main", 1): [r"again \xff"],
        }
        for (name, restart), lines in runs.items():
            seal = closing(daemon, uid=uid, container=name, restart=restart)
            assert (seal["kind"], seal.get("lines")) == ("seal", len(lines)), seal
            assert messages(daemon, uid=uid, container=name, restart=restart) == lines
    with daemon:
        pass
    assert len(daemon.records(kind="seal")) == 4
    assert len(daemon.records("_cluster", reason="reader-started")) == 2


def nothing_repeats_after_a_crash_or_a_cut_even_with_too_few_streams(cluster, namespace, folder):
    token = cluster.token(namespace, LOG_RULES)
    with cluster.network():
        api_proxy = Proxy(API_IP, 443)
    kubeconfig = cluster.kubeconfig(f"https://127.0.0.1:{api_proxy.port}", token=token)
    options = "--api-logs", "--api-log-streams", 2, "-n", namespace, "--kubeconfig", kubeconfig
    names = ["a", "b", "c"]

    def all_advance():
        before = {name: len(messages(daemon, pod=name)) for name in names}
        eventually(lambda: all(len(messages(daemon, pod=n)) > before[n] for n in names), 120)

    with api_proxy, cluster.daemon(folder / "archive", *options) as daemon:
        cluster.apply(namespace, *(pod(name, COUNT) for name in names))
        all_advance()
        assert "too many containers for --api-log-streams 2" in daemon.log
        daemon.kill()
        daemon.start()
        all_advance()
        api_proxy.cut()
        for name in names:
            signal(cluster, namespace, name)
        for name in names:
            seal, lines = closing(daemon, pod=name), messages(daemon, pod=name)
            assert_counted_once(lines)
            assert seal.get("lines") == len(lines), seal


def what_went_meanwhile_is_a_gap_and_a_namesake_is_kept_apart(cluster, namespace, folder):
    until = "until [ -e /tmp/{} ]; do sleep 0.1; done"
    flood = f"echo before; {until.format('go')}; seq 60000; {until.format('stop')}; echo after"
    with cluster.daemon(folder / "archive", "--api-logs", "-n", namespace) as daemon:
        old, rotated = cluster.apply(namespace, pod("w", "echo old; sleep 600"), pod("r", flood))
        eventually(lambda: len(messages(daemon)) == 2, 120)
    signal(cluster, namespace, "r", "go")
    cluster.delete(namespace, "pod/w")
    [new] = cluster.apply(namespace, pod("w", "echo new"))
    eventually(lambda: matching(cluster.var_log, f"pods/*_{rotated}/main/0.log.*"), 120)
    signal(cluster, namespace, "r")
    cluster.wait_for_phase(namespace, "w", "Succeeded")
    with daemon:
        assert closing(daemon, uid=old)["reason"] == "log-gone"
        assert closing(daemon, uid=new)["kind"] == "seal"
        assert closing(daemon, uid=rotated)["reason"] == "log-rotated"
        eventually(lambda: "after" in messages(daemon, uid=rotated), 120)
    assert (messages(daemon, uid=old), messages(daemon, uid=new)) == (["old"], ["new"])
    assert not daemon.records(kind="seal", uid=rotated)


def a_log_that_may_not_be_read_is_a_gap_and_the_permission_is_named(cluster, namespace, folder):
    kubeconfig = cluster.kubeconfig(token=cluster.token(namespace, manifests.WATCH_RULES))
    options = "--api-logs", "-n", namespace, "--kubeconfig", kubeconfig
    daemon = cluster.daemon(folder / "archive", *options)
    with ExitStack() as stack:
        stack.push(daemon.start(until="waiting for access"))
        private = {"annotations": {"fluentbit.io/exclude": "true"}}
        uid, excluded = cluster.apply(namespace, pod("train"), pod("private", metadata=private))
        assert closing(daemon, uid=excluded)["reason"] == "excluded"
        eventually(lambda: "allow the verb get on the resource pods/log" in daemon.log, 120)
        cluster.delete(namespace, "pod/train")
        assert closing(daemon, uid=uid)["reason"] == "log-gone"


CASES = [
    init_containers_and_restarts_are_read_and_sealed,
    nothing_repeats_after_a_crash_or_a_cut_even_with_too_few_streams,
    what_went_meanwhile_is_a_gap_and_a_namesake_is_kept_apart,
    a_log_that_may_not_be_read_is_a_gap_and_the_permission_is_named,
]


@pytest.fixture(scope="module")
def outcomes(cluster, tmp_path_factory):
    with together(cluster, tmp_path_factory, CASES) as futures:
        yield futures


@pytest.mark.parametrize("case", CASES)
def test_api_logs(case, outcomes):
    outcomes[case].result()
