"""What a service that is bound to a namespace hides inside that namespace's own records."""

import re

import pytest
from msgspec.structs import replace

from afterpod.loglines import Line, Origin, encode_each
from afterpod.query.model import (
    ForbiddenError,
    LogOptions,
    NotFoundError,
    PageRequest,
    ReportOptions,
    Scope,
    Target,
    WaitOptions,
)
from afterpod.query.service import QueryService
from afterpod.records import (
    Diagnosis,
    Memory,
    Outcome,
    Pod,
    Seal,
    Stuck,
)
from afterpod.remote.api_format import QUERIES
from support.scenes import Scene

ALL = Scope()
UID = "11111111-2222-3333-4444-555555555555"
NODE = {"kind": "Node", "name": "node-1", "namespace": None}


def bound(root, **options):
    return QueryService([root], ["ml"], node_events=True, specs=True, warn=pytest.fail, **options)


def everything(service, *targets):
    """The text of every answer that the server offers."""
    answers = {
        "namespaces": service.namespaces(),
        "target_names": service.target_names(ALL),
    }
    asks = {
        "overview": lambda t: service.overview(ALL, t and "node-1"),
        "ls": lambda t: list(service.ls(t, ALL)),
        "report": lambda t: service.report(t, ALL, ReportOptions()),
        "count_by_status": lambda _: service.count_by_status(ALL),
        "runs": lambda t: t and service.runs(t, ALL, 10),
        "events": lambda t: [service.events(t, ALL), service.events(Target("node-1", "node"), ALL)],
        "logs": lambda t: [r := service.logs(t, ALL, LogOptions()), *r.batches],
        "log_page": lambda t: service.log_page(t, ALL, LogOptions(), PageRequest()),
        "why": lambda t: t and service.why(t, ALL, details=True),
        "spec": lambda t: t and service.spec(t, ALL),
        "wait": lambda t: t and list(service.wait(t, ALL, WaitOptions(timeout=0))),
    }
    for name, ask in asks.items():
        for target in (None, *map(Target.parse, targets)):
            try:
                answers.setdefault(name, []).append(ask(target))
            except (NotFoundError, ForbiddenError) as error:
                answers[name].append(str(error))
    assert answers.keys() == QUERIES.keys(), "a new query needs a row above"
    return repr(answers)


@pytest.fixture
def masked(scene):
    """Gives an Event's message as the team of `ml` gets it."""

    def shown(reason, message, about=None):
        scene.event(about or {"kind": "Pod", "name": "a"}, reason, message, 1)
        scene.commit()
        events = bound(scene.root).events(about and Target("node-1", "node"), ALL)
        [event] = [event for event in events if event.reason == reason]
        return event.message

    return shown


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("Preempted", "Preempted by rival/secret-0 on node node-1"),
        ("Preempted", "by rival/secret.v2."),
        ("Preempted", f"Preempted by pod {UID} on node node-1"),
        ("Preempted", f"to accommodate a workload (UID: {UID}); preemptor path: /rival/secret; x"),
        ("PreemptedWorkload", f"Preempted workload rival/a (UID: {UID}) in ClusterQueue secret; x"),
        ("Informational", f"Preempted by {UID} from application secret-app in root.rival"),
        (
            "Evict",
            "Pod ml/a was preempted by workload rival/secret. ours uses <GPU: 2> with a quota of "
            "<GPU: 1>, and so on.\nrival uses <GPU: 11111> with a quota of <GPU: 11111>.",
        ),
        ("Evict", "Pod is evicted, because of preempt by <rival/secret>"),
        ("Evict", 'Pod ml/a was reclaimed for job "secret" in namespace "rival"'),
        ("FailedScheduling", "port 80 is in use by pod secret in namespace rival"),
        ("FailedBinding", 'volume "pv" is already bound to the claim "rival/secret"'),
        ("FailedAttachVolume", "Volume is already used by 11111 pod(s) in different namespaces"),
        ("FailedCreatePodSandBox", f"the address is held by secret_rival_{UID}_0"),
        ("Anything", f"blocked by secret-0_rival({UID})"),
    ],
)
def test_another_teams_names_are_masked(masked, reason, message):
    shown = masked(reason, message)
    assert not any(text in shown for text in ("rival", "secret", "11111")), shown


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("Scheduled", "Successfully assigned ml/train-0 to node-1"),
        ("FailedScheduling", "0/3 nodes are available: 3 Insufficient nvidia.com/gpu. preemption:"),
        ("FailedScheduling", "1 node(s) had untolerated taint {node.kubernetes.io/not-ready: }"),
        ("FailedScheduling", "3 node(s) didn't match Pod's node affinity/selector."),
        ("FailedScheduling", "1 node(s) didn't match pod affinity/anti-affinity rules"),
        ("FailedMount", f'open /var/lib/kubelet/pods/{UID}/volumes: no secret "a"'),
        ("FailedMount", "mount failed: i/o timeout, and then an input/output error"),
        ("FailedMount", 'failed to get secret ml/token in namespace "ml"'),
        ("Failed", 'Failed to pull image "library/trainer": not found'),
        ("Pulling", 'Pulling image "someone/preemption-test"'),
    ],
)
def test_what_is_about_the_teams_own_pod_is_kept(masked, reason, message):
    assert masked(reason, message) == message


def test_a_nodes_event_keeps_only_what_is_about_the_node(masked):
    assert "secret" not in masked("OOMKilling", "Killed process 7 (secret)", NODE)
    assert "secret" not in masked("NodeNotReady", "while stopping rival/secret", NODE)
    assert masked("Rebooted", "Node a has been rebooted", NODE) == "Node a has been rebooted"
    gpu = masked("GPUError", "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=secret", NODE)
    assert (gpu.startswith("Xid (PCI:0000:3b:00): 79 "), "secret" in gpu) == (True, False)


def test_no_answer_has_a_trace_of_the_other_team(scene):
    rival = scene.pod("secret-0", namespace="rival").start().prints("secret line").exit(1)
    job = scene.job()
    waiting = job.pod("waiting", node=None).unschedulable(1, "the volume is held by rival/secret-0")
    victim = job.pod("victim").start().prints("ours")
    victim.disrupted(
        "PreemptionByScheduler", "default-scheduler: preempting to accommodate rival/secret-0"
    )
    victim.event("Preempted", f"Preempted by pod {rival.uid} on node node-1", 5).delete(6)
    scene.event(job.reference, "Stopped", f"Preempted for (UID: {rival.uid})", 5)
    scene.event(NODE, "OOMKilling", "Killed process 9 (secret-trainer)", 4, "Warning")
    scene.commit()
    targets = "job/train", victim.name, waiting.name, "secrex-0"
    seen_by_admin = everything(QueryService([scene.root], warn=pytest.fail), *targets)
    seen_by_team = everything(bound(scene.root), *targets)
    for trace in ("secret-0", "secret-trainer", "rival", rival.uid):
        assert trace in seen_by_admin
        assert re.findall(f".{{,80}}{trace}", seen_by_team) == []
    assert bound(scene.root).why(Target("victim"), ALL).answer.cause == "preempted"


def test_a_preemptor_in_the_same_namespace_is_still_named(scene):
    urgent = scene.pod("urgent")
    victim = scene.pod().start()
    victim.event("Preempted", f"Preempted by pod {urgent.uid} on node node-1", 5).delete(6)
    scene.commit()
    assert "pod urgent" in repr(bound(scene.root).why(Target("train"), ALL).answer)


def test_masking_changes_nothing_in_the_recordings_but_the_clusters_load(recorded):
    def read(namespaces):
        return QueryService([recorded], namespaces, specs=True, warn=pytest.fail).records("events")

    namespaces = {path.name for path in recorded.glob("[a-z]*")}
    whole = [record for record in read(None) if record.namespace in namespaces]
    shown = [record for name in sorted(namespaces) for record in read([name])]
    assert any(isinstance(record, Pod) and record.cluster_load for record in whole)
    assert shown == [replace(r, cluster_load=None) if isinstance(r, Pod) else r for r in whole]


@pytest.mark.parametrize("filler", [0, 400], ids=["one block", "several blocks"])
def test_a_new_namespace_inherits_nothing_even_if_it_is_written_late(scene, filler):
    job = scene.job("train")
    old = job.pod("secret-0").start().prints("secret line")
    for number in range(filler):
        old.event("BackOff", f"secretive {number} {'x' * 900}", 3)
    scene.pod("again").start().prints("secret too").exit(1).delete(20)
    scene.commit()
    # The namespace is created again at 100. A writer that was down reports the rest afterwards.
    old.prints("secret, from a node whose clock is ahead", at=101).delete(150)
    job.delete(150)
    scene.gap("unproven", 150, pod=old.name, uid=old.uid, container="main", restart=0)
    late = {"time": scene.time(150), "namespace": "ml", "message": "secret"}
    of_old = {**late, "pod": old.name, "uid": old.uid, "container": "main", "restart": 0}
    of_job = {**late, "workload": "job/secret", "workload_uid": job.uid}
    scene.add(
        Diagnosis(**of_old, signature="secret"),
        Memory(**of_old, oom_kills=1),
        Outcome(**of_job, cause="deleted", pod_counts={}, started=late["time"], ended=late["time"]),
        # Nothing else is left of this one.
        Stuck(
            **late, pod="secret-1", trouble="unschedulable", since=scene.time(-900), stuck_pods=1
        ),
    )
    scene.gap("expired", 150, pods=["secret-0", "new-0"], files="logs", to=scene.time(150))
    scene.job("train", 110).pod("new-0", 110).start(111).prints("new line", at=112).exit(1, 120)
    scene.pod("again", 110).start(111).prints("new too", at=112)
    scene.commit()
    targets = "job/train", "again", "secrex-0", old.uid[:-1]
    assert "secret" in everything(bound(scene.root), *targets)
    seen = everything(bound(scene.root, created={"ml": scene.time(100)}), *targets)
    assert re.findall(f".{{,80}}(?:secret|{old.uid}|{job.uid})", seen) == []
    assert all(text in seen for text in ("new line", "new too"))


def test_the_namespace_of_the_same_name_in_another_cluster_is_hidden(tmp_path):
    for cluster, name in (("east", "ours"), ("west", "secret")):
        with Scene(tmp_path, writer=cluster, cluster=cluster) as scene:
            scene.pod(name).start().prints(f"{name} line").exit(1)
            scene.gap("expired", 20, pods=["ours", "secret"], files="logs", to=scene.time(20))
    seen = everything(bound(tmp_path, cluster="east"), "ours", "secrex")
    assert "ours line" in seen
    assert "secret" not in seen


def test_the_gap_for_expired_files_does_not_name_the_earlier_pods(scene):
    scene.gap("expired", 900, pods=["secret-0"], files="events", to=scene.time(50))
    for number in range(300):  # enough for a block of the index
        scene.event({"kind": "Job", "name": "new"}, "Note", f"{number} {'x' * 900}", 901)
    scene.commit()
    assert bound(scene.root).why(Target("secret-0"), ALL).answer.timeline
    later = bound(scene.root, created={"ml": scene.time(100)})
    assert "secret" not in everything(later, "secrex-0")
    with pytest.raises(NotFoundError):
        later.why(Target("secret-0"), ALL)


@pytest.mark.parametrize("namespaces", [["ml"], None], ids=["team", "cluster-wide"])
def test_without_a_name_for_its_cluster_a_reader_sees_no_named_one(tmp_path, namespaces):
    for cluster, name in ((None, "ours"), ("west", "secret")):
        with Scene(tmp_path, writer=name, cluster=cluster) as scene:
            for number in range(300):  # enough for a block of the index
                scene.event({"kind": "Job", "name": name}, "Note", f"{number} {'x' * 900}", 1)
            scene.pod(name).start().prints(*[f"{name} line {'x' * 900}"] * 300).exit(1)
    warnings = []
    service = QueryService([tmp_path], namespaces, cluster="", warn=warnings.append)
    seen = everything(service, "ours", "secrex")
    assert service.count_by_status(ALL) == {"error": 1}
    assert service.overview(ALL, "node-1", only_failed=True).message == "1 of 1 pod failed"
    assert "ours line" in seen
    assert "secret" not in seen
    assert "--cluster" in warnings[0]


@pytest.mark.parametrize("lines", [0, 1, 600], ids=["none", "unindexed", "indexed"])
def test_an_earlier_pod_that_no_watch_saw_is_hidden_though_it_is_sealed_late(scene, lines):
    old = {"namespace": "ml", "pod": "secret-0", "uid": UID, "container": "main", "restart": 0}
    printed = [Line(scene.time(-7000), "x" * 900, "stdout")] * lines
    if printed:
        scene.batch.add_lines(encode_each(Origin(**old), printed))
    scene.add(Seal(time=scene.time(150), message="sealed", lines=lines, **old))
    scene.pod("new-0", 110).start(111).prints("new line", at=112).exit(1, 120)
    scene.commit()
    assert "secret" in everything(bound(scene.root), "secrex-0")
    seen = everything(bound(scene.root, created={"ml": scene.time(100)}), "secrex-0", "new-0")
    assert "secret" not in seen
    assert "new line" in seen


def test_a_reader_of_some_namespaces_of_a_name_sees_none_of_the_others(scene):
    pods = {}
    for name, at in (("first", 0), ("secret-a", 100), ("second", 200), ("secret-b", 300)):
        job = scene.job(name, at + 1)
        pods[name] = job.pod(f"{name}-0", at + 1).start(at + 2).prints(f"from {name}", at=at + 3)
        job.report("Failed", at + 9)
    # As a writer that was down reports them: in the time of the next namespace.
    pods["first"].exit(7, 150)
    pods["secret-a"].prints("secret and late", at=250).exit(1, 251)
    scene.commit()
    periods = [(scene.time(at), scene.time(at + 100)) for at in (0, 200)]
    service = bound(scene.root, created={"ml": periods[0][0]}, periods={"ml": periods})
    answers = everything(service, "job/first", "job/second", "job/secre-a", "secre-b-0")
    assert "secret" not in answers
    assert all(f"from {name}" in answers for name in ("first", "second"))
    assert [row.exit_code for row in service.ls(None, ALL)] == [7, None]
    assert sum(service.count_by_status(ALL).values()) == 2
