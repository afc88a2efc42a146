"""`run --node-logs` against the real kubelet and containerd."""

import json
import os
import threading
import time
from collections import defaultdict

import pytest

from afterpod.sources.container_filter import pod_uid_in
from support import manifests
from support.cluster import NODE
from support.node import IN_A_POD, messages, verdicts
from support.product import afterpod, eventually, matching

IS_LONG = os.environ.get("AFTERPOD_LONG_TESTS") == "1"
SHORT_PODS = 100 if IS_LONG else 8
PATIENCE = 180

# More than the cluster's rotation size, in numbered lines that go on where the last lot ended.
FLOOD = 'flood() { seq $(($1 * 1200)) $(($1 * 1200 + 1199)) | sed "s/$/ $(printf %0900d 0)/"; }'


class Gates:
    """Lets a test say when a container goes on: its script calls `gate NAME`."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def pod(self, name, script, **fields):
        gate = "gate() { touch /gates/at-$1; until [ -e /gates/$1 ]; do sleep 0.2; done; }"
        mounts = [{"name": "gates", "mountPath": "/gates"}]
        return manifests.pod(
            name,
            containers=[manifests.container(f"{gate}; {FLOOD}; {script}", volumeMounts=mounts)],
            volumes=[{"name": "gates", "hostPath": {"path": str(self.folder)}}],
            **fields,
        )

    def reached(self, name):
        eventually((self.folder / f"at-{name}").exists, PATIENCE, f"the gate {name}")

    def open(self, *names):
        for name in names:
            (self.folder / name).touch()


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path / "gates")


@pytest.fixture
def reader(cluster, namespace, tmp_path):
    def make(*args, archive="archive", **options):
        return cluster.daemon(
            tmp_path / archive, "--node-logs", "/var/log/pods", "-n", namespace, *args, **options
        )

    return make


def log_files(cluster, namespace, pod="*", name="*"):
    return matching(cluster.var_log, f"pods/{namespace}_{pod}_*/main/{name}")


def flood_through_a_rotation(cluster, namespace, gates, pod, lot):
    before = set(log_files(cluster, namespace, pod, "0.log.*[0-9]"))
    gates.open(f"{pod}-{lot}")
    eventually(
        lambda: set(log_files(cluster, namespace, pod, "0.log.*[0-9]")) - before,
        PATIENCE,
        "kubelet to rotate",
    )


def verdict(daemon, namespace, pod, **wanted):
    return eventually(
        lambda: verdicts(daemon, namespace, pod=pod, **wanted), PATIENCE, f"a verdict on {pod}"
    )


def logs_status(daemon, namespace, target):
    done = afterpod("why", target, "-n", namespace, "--archive", daemon.archive, "-o", "json")
    return [pod["logs"] for pod in json.loads(done.stdout)["pods"]]


def test_short_pods_are_complete_although_afterpod_is_killed_again_and_again(
    cluster, namespace, reader
):
    pods = [manifests.pod(f"short-{n}", "seq 200; exit 1") for n in range(SHORT_PODS)]
    with reader() as daemon:
        is_done, kills = threading.Event(), []

        def keep_killing():
            while not is_done.wait(8 if IS_LONG else 2):
                daemon.kill()
                kills.append(daemon.start())

        killer = threading.Thread(target=keep_killing)
        killer.start()
        try:
            uids = cluster.churn(namespace, pods)
        finally:
            is_done.set()
            killer.join()
        eventually(lambda: len(verdicts(daemon, namespace)) >= SHORT_PODS, PATIENCE, "verdicts")
        assert len(kills) >= (5 if IS_LONG else 1)
        assert daemon.records(namespace, kind="gap") == []
        seals = daemon.records(namespace, kind="seal")
        assert sorted((seal["uid"], seal["lines"]) for seal in seals) == sorted(
            (uid, 200) for uid in uids
        )
        lines = defaultdict(list)
        for record in daemon.records(namespace, kind="log"):
            lines[record["uid"]].append(int(record["message"]))
        assert lines == {uid: list(range(1, 201)) for uid in uids}
        eventually(lambda: not matching(cluster.var_log, f"afterpod-hold/*/{namespace}_*"))
    for pod in pods if IS_LONG else pods[:1]:
        assert logs_status(daemon, namespace, pod["metadata"]["name"]) == ["complete"]


def test_what_happens_while_afterpod_is_down(cluster, namespace, reader, gates):
    pods = [
        gates.pod("finishes", "echo before; gate down; seq 100; printf 'last words'; exit 1"),
        gates.pod("quiet", "echo only; gate down; sleep 2"),
        gates.pod("rotates", "echo before; gate rotates-0; flood 0; gate rotated; echo after"),
    ]
    with reader() as daemon:
        cluster.apply(namespace, *pods)
        eventually(lambda: len(messages(daemon, namespace)) == 3, PATIENCE, "the first lines")
    gates.open("down")
    cluster.apply(namespace, manifests.pod("unseen", "echo never read"))
    flood_through_a_rotation(cluster, namespace, gates, "rotates", 0)
    gates.open("rotated")
    cluster.delete_pods_as_they_end(namespace)
    eventually(lambda: not log_files(cluster, namespace), PATIENCE, "kubelet to remove the logs")

    with daemon:
        assert verdict(daemon, namespace, "finishes") == ["seal"]
        assert verdict(daemon, namespace, "quiet") == ["seal"]
        assert verdict(daemon, namespace, "rotates") == ["unproven"]
        assert verdict(daemon, namespace, "unseen") == ["run-missed"]
    whole = ["before", *map(str, range(1, 101)), "last words"]
    assert messages(daemon, namespace, pod="finishes") == whole
    assert messages(daemon, namespace, pod="quiet") == ["only"]
    assert len(messages(daemon, namespace, pod="rotates")) == 1201
    statuses = {"finishes": "complete", "rotates": "unverified", "unseen": "incomplete"}
    for pod, status in statuses.items():
        assert logs_status(daemon, namespace, pod) == [status]


def test_a_container_that_exits_while_containerd_is_stopped_is_never_sealed(
    cluster, namespace, reader, gates
):
    pods = [
        gates.pod("exits", "echo before; gate stopped; echo lost; touch /gates/at-exit"),
        gates.pod("survives", "echo before; gate stopped; echo meanwhile; gate back; sleep 2"),
    ]
    with (
        reader() as watching,
        reader("--no-cluster", archive="blind") as blind,
        reader(archive="absent") as absent,
        reader(archive="in-a-pod", command=IN_A_POD) as in_a_pod,
    ):
        cluster.apply(namespace, *pods)
        for daemon in (watching, blind, absent, in_a_pod):
            eventually(lambda d=daemon: len(messages(d, namespace)) == 2, PATIENCE, "first lines")
        absent.stop()
        in_a_pod.stop()
        with cluster.stopped("containerd"):
            gates.open("stopped")
            gates.reached("exit")
        eventually(lambda: "meanwhile" in messages(watching, namespace), PATIENCE, "the runtime")
        gates.open("back")
        assert verdict(watching, namespace, "exits") == ["unproven"]
        assert verdict(watching, namespace, "survives") == ["seal"]
        assert verdict(absent.start(), namespace, "exits") == ["unproven"]
        assert verdict(in_a_pod.start(), namespace, "exits") == ["unproven"]
        if IS_LONG:  # after an outage kubelet is slow to remove the files
            cluster.delete_pods_as_they_end(namespace)
            assert verdict(blind, namespace, "exits") == ["unproven"]
    assert logs_status(watching, namespace, "exits") == ["unverified"]


def test_rotations_a_crash_loop_and_a_static_pod_reach_a_central_archive_that_was_away(
    cluster, namespace, reader, gates, tmp_path
):
    lots = 7 if IS_LONG else 3
    flood = f"for n in $(seq 0 {lots - 1}); do gate floods-$n; flood $n; done; gate end; echo end"
    runs = 4 if IS_LONG else 2
    crash = (
        f"echo >> /gates/runs; n=$(wc -l < /gates/runs); seq 50; [ $n = {runs} ] || exit 1; "
        "gate end"
    )
    static = gates.pod("static", "seq 30; gate end; sleep 1000", metadata={"namespace": namespace})
    manifest = cluster.static_pods / f"{namespace}.json"
    socket = f"unix:{tmp_path}/central.sock"
    with (
        cluster.daemon(tmp_path / "central", "--listen", socket, "-n", namespace) as central,
        reader("--node", NODE, "--emit-to", socket, "--emit-kinds", "all") as node,
    ):
        manifest.write_text(json.dumps(static))
        try:
            cluster.apply(
                namespace,
                gates.pod("floods", flood),
                gates.pod("crashes", crash, restartPolicy="OnFailure"),
                gates.pod("forced", "seq 10; sleep 1000"),
            )
            flood_through_a_rotation(cluster, namespace, gates, "floods", 0)
            for pod in (f"static-{NODE}", "forced"):
                eventually(lambda p=pod: messages(central, namespace, pod=p), PATIENCE, pod)
            central.kill()
            back_at = time.monotonic() + (60 if IS_LONG else 0)
            cluster.delete(namespace, "pod", "forced", "--force", "--grace-period=0")
        finally:
            manifest.unlink()
        for pod in (f"static-{NODE}", "forced"):
            verdict(node, namespace, pod)
        node.kill()
        flood_through_a_rotation(cluster, namespace, gates, "floods", 1)
        node.start()
        for lot in range(2, lots):
            flood_through_a_rotation(cluster, namespace, gates, "floods", lot)
        time.sleep(max(back_at - time.monotonic(), 0))
        central.start()
        gates.open("end")
        for pod in ("floods", "crashes"):
            wait = ["wait", pod, "--for", "archived", "--timeout", "110s"]
            afterpod(*wait, "-n", namespace, "--archive", central.archive)
        for pod in (f"static-{NODE}", "forced"):
            assert verdict(central, namespace, pod) == ["seal"]
        cluster.delete_pods_as_they_end(namespace)

    def counted(count):
        return [str(number) for number in range(1, count + 1)]

    *flooded, last = messages(central, namespace, pod="floods")
    assert [int(line.split()[0]) for line in flooded] == list(range(lots * 1200))
    assert last == "end"
    for restart in range(runs):
        assert messages(central, namespace, pod="crashes", restart=restart) == counted(50)
    assert verdicts(central, namespace, pod="crashes") == ["seal"] * runs
    assert messages(central, namespace, pod=f"static-{NODE}") == counted(30)
    mirror = central.records(namespace, kind="pod", pod=f"static-{NODE}")[0]
    assert len(messages(central, namespace, uid=mirror["uid"])) == 30
    for pod in ("floods", "crashes", "forced", f"static-{NODE}"):
        assert logs_status(central, namespace, pod) == ["complete"]
    assert {record["kind"] for record in node.records(namespace)} == {"log", "memory", "seal"}


def test_pods_are_left_out_by_annotation_label_and_name(cluster, namespace, reader):
    def pod(name, annotation=None, team="ml"):
        metadata = {"annotations": {annotation: "true"} if annotation else {}}
        script = "echo out; echo err >&2"
        return manifests.pod(name, script, labels={"team": team}, metadata=metadata)

    with reader("-l", "team=ml", "--exclude-pods", "*/named") as daemon:
        cluster.apply(
            namespace,
            pod("other-team", team="web"),
            pod("annotated", "fluentbit.io/exclude"),
            pod("one-stream", "fluentbit.io/exclude_stderr-main"),
            pod("named"),
            pod("plain"),
        )
        mounts = manifests.pod("mounts", "cat /proc/self/mountinfo", labels={"team": "ml"})
        (uid,) = cluster.apply(namespace, mounts)
        assert verdict(daemon, namespace, "mounts") == ["seal"]
        assert verdict(daemon, namespace, "plain") == ["seal"]
        for name in ("annotated", "one-stream", "named"):
            assert verdict(daemon, namespace, name) == ["excluded"]
        cluster.wait_for_phase(namespace, "other-team", "Succeeded")
        eventually(lambda: not matching(cluster.var_log, f"afterpod-hold/*/{namespace}_*"))
        wait = ["wait", "annotated", "--for", "archived", "--archive", daemon.archive]
        refused = afterpod(*wait, check=False)
    assert refused.returncode == 1
    assert "fluentbit.io/exclude" in refused.stdout + refused.stderr
    found = {(line["pod"], line["message"]) for line in daemon.records(namespace, kind="log")}
    # This is how afterpod in a pod knows which one not to read.
    assert pod_uid_in("\n".join(messages(daemon, namespace, pod="mounts"))) == uid
    assert {each for each in found if each[0] != "mounts"} == {
        ("plain", "out"),
        ("plain", "err"),
        ("one-stream", "out"),
    }
    assert daemon.records(namespace, pod="other-team") == []


@pytest.mark.skipif(not IS_LONG, reason="needs AFTERPOD_LONG_TESTS=1")
def test_a_static_pod_that_is_made_again_in_the_same_folder_is_another_pod(
    cluster, namespace, reader
):
    static = manifests.pod("again", "seq 30; sleep 1000", metadata={"namespace": namespace})
    manifest = cluster.static_pods / f"{namespace}.json"
    with reader() as daemon:
        for life in (1, 2):
            manifest.write_text(json.dumps(static))
            try:
                eventually(lambda n=life: len(messages(daemon, namespace)) == 30 * n, PATIENCE)
            finally:
                manifest.unlink()
            eventually(lambda n=life: len(verdicts(daemon, namespace)) >= n, PATIENCE)
            eventually(lambda n=life: len(daemon.records(namespace, kind="end")) == n, PATIENCE)
    assert logs_status(daemon, namespace, f"again-{NODE}") == ["complete"] * 2
