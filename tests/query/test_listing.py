import json

import pytest

from afterpod.archive.write.batch import Batch
from afterpod.loglines import Line, Origin, encode_each
from afterpod.query.model import Scope
from afterpod.query.service import QueryService
from afterpod.render.why_phrases import group_text
from afterpod.runtime import times
from support.replay import SCENARIOS
from support.scenes import Scene, ask, owner
from support.writing import TIME, lines, opened

HOUR = 3600
EVICTIONS = ("karpenter", "emptydir-advice")


def test_failures_of_the_last_day(tmp_path):
    with Scene(tmp_path / "archive", start=times.shifted(times.now(), -48 * HOUR)) as scene:
        scene.pod("long-ago").start().exit(1).delete(40 * HOUR)
        scene.pod("long-run").start().exit(137, 40 * HOUR, "OOMKilled")
        for name, code in (("fine", 0), ("bad-1", 1), ("bad-2", 2)):
            scene.pod(name, 41 * HOUR).start(41 * HOUR).exit(code, 42 * HOUR)
        scene.pod("stuck", 43 * HOUR, node=None).unschedulable(43 * HOUR)
        scene.pod("db-0", owned_by=owner("StatefulSet", "db", "apps/v1")).start().delete(44 * HOUR)
        scene.pod("chatty").start().prints("still here", at=47 * HOUR)
        refused = scene.job("refused", 45 * HOUR)
        scene.event(refused.reference, "FailedCreate", "exceeded quota", 45 * HOUR, "Warning")
        header, *rows, _, _, summary = scene.ask(
            "ls", "--failed", "--since", "24h"
        ).stdout.splitlines()
        assert " ".join(header.split()) == "NAMESPACE NAME WORKLOAD STATUS BLAME RETRY AGE ENDED"
        assert [row.split()[1] for row in rows] == ["long-run", "bad-1", "bad-2", "stuck", "<none>"]
        assert summary == "5 failed: 2 error, 1 oom-killed, 1 unschedulable, 1 never-created"
        recent = map(json.loads, scene.ask("ls", "--since", "2h", "-o", "json").stdout.splitlines())
        assert ("chatty", "Running") in [(row.get("pod"), row.get("phase")) for row in recent]


def test_pods_with_only_lines_are_listed_and_labels_select(scene):
    scene.batch = lines("ml", ["hello"], pod="unseen")
    scene.pod("a", labels={"team": "x"})
    assert "unseen" in scene.ask("ls").stdout
    assert [
        line.split()[0] for line in scene.ask("ls", "-n", "ml", "-l", "team=x").stdout.splitlines()
    ] == ["NAME", "a"]


def test_a_target_lists_the_pods_of_all_its_runs(recorded):
    rows = map(json.loads, ask(recorded, "ls", "job/train", "-o", "json").stdout.splitlines())
    causes = [row["cause"] for row in rows]
    assert (causes.count("error"), causes.count("never-created"), len(causes)) == (3, 2, 8)


def test_events_are_listed_once_with_their_latest_count(recorded):
    header, *rows = ask(
        recorded, "events", "-n", "init-crashloop", "--warnings"
    ).stdout.splitlines()
    assert header.split() == ["LAST", "SEEN", "TYPE", "REASON", "OBJECT", "MESSAGE"]
    assert ["(x5 over 50s)" in row and "BackOff" in row for row in rows] == [True]


def test_a_workloads_events_include_its_owners_and_its_nodes(recorded):
    listed = ask(recorded, "events", "job/train", "-n", "node-lost", "-o", "json").stdout
    events = list(map(json.loads, listed.splitlines()))
    assert {event["object"]["kind"] for event in events} == {"Job", "Pod", "Node"}
    assert [e["time"][:19] for e in events] == sorted(e["time"][:19] for e in events)
    assert "RemovingNode" in ask(recorded, "events", "node/node-1").stdout


def test_an_event_without_a_uid_goes_to_the_pod_that_had_the_name_then(scene):
    old = scene.pod().start().exit(1).delete(11)
    scene.event({"kind": "Pod", "name": "train"}, "Evict", "too early to know", 105)
    new = scene.pod(at=100).start(101)
    assert "too early" in scene.ask("events", new.uid).stdout
    assert "too early" not in scene.ask("events", old.uid).stdout


def test_a_pod_that_was_refused_for_its_name_is_listed(scene):
    scene.audit("create", 422, "metadata.name: Invalid value", 0, pod="Team/")
    assert json.loads(scene.ask("ls", "--failed", "-o", "json").stdout)["pod"] == "Team/"


def test_a_nodes_own_events_are_listed_in_a_period(recorded):
    listed = ask(recorded, "events", "--node", "node-1", "--since", "2020-01-01").stdout
    assert "RemovingNode" in listed


def test_pods_known_only_by_their_lines_are_listed_in_each_namespace(tmp_path):
    with opened(tmp_path) as writer:
        for namespace in ("ml", "web"):
            batch = Batch()
            batch.add_lines(encode_each(Origin(namespace, "db-0"), [Line(TIME, "ready")]))
            writer.commit([batch])
    rows = QueryService([tmp_path], warn=pytest.fail).ls(None, Scope())
    assert [(row.namespace, row.pod) for row in rows] == [("ml", "db-0"), ("web", "db-0")]


def test_a_pod_that_reuses_a_name_and_has_only_lines_is_listed(scene):
    scene.pod("web-0").start().exit(0).delete(20)
    origin = Origin("ml", "web-0", container="main", container_id="b" * 12)
    scene.batch.add_lines(encode_each(origin, [Line(scene.time(HOUR), "the second one")]))
    rows = map(json.loads, scene.ask("ls", "-o", "json").stdout.splitlines())
    assert [row.get("cause") for row in rows] == ["succeeded", None]


def test_a_lost_peer_is_hidden_only_behind_a_failure_of_its_own_run(scene):
    lost = "RuntimeError: NCCL error: remote process exited or there was a network error"
    for name in ("a", "b", "typo"):
        job = scene.job(name)
        job.pod(f"{name}-0").start().prints(lost, at=9).exit(1)
    job.pod("typo-1").start().prints("NameError: name 'modle'", at=8).exit(1)
    scene.commit()
    service = QueryService([scene.root], warn=pytest.fail)
    groups = service.groups(service.ls(None, Scope()))
    assert [([row.pod for row in rows], group.is_consequence) for group, rows in groups] == [
        (["a-0", "b-0"], False),
        (["typo-1"], False),
        (["typo-0"], True),
    ]


def test_a_group_does_not_give_one_members_details_as_true_of_all(tmp_path):
    ask(tmp_path, "import", *SCENARIOS.glob("evict*/"), *SCENARIOS.glob("image-*/"))
    ask(tmp_path, "import", *(SCENARIOS.parent / "reports" / c / "input" for c in EVICTIONS))
    service = QueryService([tmp_path], warn=pytest.fail)
    groups = service.groups(service.ls(None, Scope()))
    assert sum(group.cause == "evicted" for group, _ in groups) > 1
    for group, rows in groups:
        is_shared = all(row.message == group.message for row in rows)
        assert group.signature or is_shared != group_text(group).startswith("for example: ")
