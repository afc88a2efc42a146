"""Once per thing, under its own pod, across restarts, in bounded memory."""

import gc
import itertools
import json
import math
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afterpod.history.objects import PodObject, Selector
from afterpod.history.pod_history import REMEMBERED_GONE, SETTLE_SECONDS, History, Policy
from afterpod.loglines import Origin
from afterpod.records import encode_lines
from support.replay import CAUSES, edited, kinds, observe, of_kind, replay, watch_lines
from support.sender import IS_LONG

LINES = {scenario: watch_lines(scenario) for scenario in CAUSES}
scenarios = st.sampled_from(sorted(LINES))
properties = settings(deadline=None, derandomize=True, max_examples=3000 if IS_LONG else 150)


def restarted(history, saved):
    saved.update(history.take_changes())
    return History(
        Policy(), lambda prefix: {k: v for k, v in saved.items() if v and k.startswith(prefix)}
    )


@properties
@given(scenarios, st.randoms(use_true_random=True))
def test_repeated_and_reordered_input_gives_one_end_and_nothing_twice(scenario, rng):
    lines = LINES[scenario] + rng.choices(LINES[scenario], k=20)
    rng.shuffle(lines)
    history, records = History(Policy()), []
    for now, line in enumerate(lines):
        records += observe(history, line, now) + history.settle(now)
    records += history.settle(math.inf)
    pods = {line["object"]["metadata"]["uid"] for line in of_kind(lines, "Pod")}
    assert Counter(end.uid for end in kinds(records, "end")) == Counter(pods)
    for keys in (
        [(r.event_uid, r.count) for r in kinds(records, "event")],
        [(r.uid, r.container, r.restart) for r in kinds(records, "exit")],
        [(r.object.uid, r.condition) for r in kinds(records, "job")],
    ):
        assert len(keys) == len(set(keys))
    events = {line["object"]["metadata"]["uid"] for line in of_kind(lines, "Event")}
    assert {record.event_uid for record in kinds(records, "event")} == events


@properties
@given(scenarios, st.randoms(use_true_random=True))
def test_restarts_and_resent_lines_change_nothing(scenario, rng):
    lines, saved = LINES[scenario], {}
    history, records = History(Policy()), []
    for at, line in enumerate(lines):
        records += observe(history, line)
        if rng.random() < 0.2:
            history = restarted(history, saved)
            for again in lines[rng.randint(0, at) : at + 1]:
                assert observe(history, again) == []
    records += history.settle(math.inf)
    assert sorted(encode_lines(records).splitlines()) == sorted(
        encode_lines(replay(lines)).splitlines()
    )


def test_an_event_is_written_once_for_each_count_by_either_api():
    core, newer = (watch_lines("init-crashloop", name) for name in ("events.core", "events.k8s.io"))
    records = replay(core)
    assert [r.count for r in records if r.reason == "BackOff"] == [1, 2, 3, 4, 5]
    assert replay(newer) == records
    assert replay(core + newer) == records


def test_an_end_comes_within_five_seconds_and_after_its_exit():
    history = History(Policy())
    records = [record for line in LINES["oom-killed"] for record in observe(history, line, now=100)]
    assert history.settle(100) == []
    assert history.next_due == 100 + SETTLE_SECONDS < 105
    (end,) = history.settle(history.next_due)
    assert end.time > max(record.time for record in records)


def test_events_carry_their_workload_or_node():
    events = kinds(replay(LINES["node-lost"]), "event")
    about = {kind: [e for e in events if e.object.kind == kind] for kind in ("Pod", "Job", "Node")}
    assert {(e.namespace, e.node, e.workload) for e in about["Node"]} == {
        ("_cluster", "node-1", None)
    }
    assert len({(e.workload, e.workload_uid) for e in about["Pod"] + about["Job"]}) == 1
    assert about["Job"][0].workload == "job/train"
    # One of them came with no uid, after the pod was gone.
    assert len({e.uid for e in about["Pod"]}) == 1
    assert None in {e.object.uid for e in about["Pod"]}


def test_a_container_id_puts_the_names_of_a_tag_in_order():
    history = History(Policy())
    run = kinds(replay(LINES["name-reuse"], history), "exit")[0]
    names, complete = (run.namespace, run.pod, run.container), history.identities.complete
    for namespace, pod, container in itertools.permutations(names):
        found = complete(Origin(namespace, pod, container=container, container_id=run.container_id))
        assert (found.namespace, found.pod, found.container, found.uid) == (*names, run.uid)
    assert complete(Origin("a", "b", container="c", container_id=run.container_id)) is None
    assert complete(Origin(run.pod, run.namespace, run.uid)) is None


def test_a_line_is_never_given_to_a_namesake():
    history = History(Policy())
    exits = kinds(replay(LINES["name-reuse"], history), "exit")
    named = {"namespace": "name-reuse", "pod": "train-worker-0"}
    complete = history.identities.complete
    assert len({run.uid for run in exits}) == 3
    for run in exits:
        by_id = complete(Origin(**named, container_id=run.container_id, uid=exits[0].uid))
        assert (by_id.uid, by_id.node, by_id.restart, by_id.container_id) == (
            run.uid,
            "node-1",
            0,
            None,
        )
    assert complete(Origin(**named)) is None
    stale = Origin(**named, uid=exits[0].uid, container_id="f" * 64)
    assert (complete(stale), history.identities.without_doubt(stale).uid) == (None, None)
    assert complete(Origin(**named, container_id="f" * 64)) is None
    assert complete(Origin(**named, uid="a-fourth")) is None
    assert complete(Origin("elsewhere", "train-worker-0", exits[0].uid)) is None


@pytest.mark.parametrize(("seen", "cause"), [(4, "unknown"), (5, "oom-killed")])
def test_a_pod_missing_from_a_list_gets_a_gap_and_only_a_proven_cause(seen, cause):
    history = History(Policy())
    replay(of_kind(LINES["oom-killed"], "Pod")[:seen], history)
    since = "2026-12-25T11:29:12.000000000Z"
    assert history.after_listing(PodObject, "another-namespace", set(), since, 2e9) == []
    records = history.after_listing(PodObject, None, set(), since, 2e9) + history.settle(math.inf)
    pod, gap, end = records
    assert (pod.vanished, gap.reason, gap.from_, gap.uid, end.cause) == (
        True,
        "pod-vanished",
        since,
        end.uid,
        cause,
    )
    assert history.after_listing(PodObject, None, set(), since, 3e9) == []


def test_environment_arguments_and_annotations_reach_no_record_or_state():
    lines = watch_lines("job-backoff")
    for line in lines:
        seen = line["object"]
        seen["metadata"]["annotations"] = {
            "kubectl.kubernetes.io/last-applied-configuration": "hunter2"
        }
        spec = seen.get("spec", {})
        for container in spec.get("template", {}).get("spec", spec).get("containers", ()):
            container |= {
                "env": [{"name": "A", "value": "hunter2"}],
                "args": ["hunter2"],
                "command": ["hunter2"],
            }
    history = History(Policy())
    written = encode_lines(replay(lines, history)) + b"".join(
        filter(None, history.take_changes().values())
    )
    assert b"train-brlt7" in written
    assert b"hunter2" not in written


def test_a_refusal_that_quotes_the_environment_is_kept_without_it():
    quoted = 'spec.containers[0].env[0].value: Invalid value: \\"hunter2\\": exceeded quota'
    events = kinds(
        replay(edited(watch_lines("failedcreate-quota"), {"exceeded quota": quoted})), "event"
    )
    assert all("env[0].value: Invalid value: [redacted]: exceeded" in e.message for e in events)
    assert events


def test_a_selector_leaves_out_other_pods_and_their_events():
    records = replay(
        LINES["job-backoff"] + LINES["oom-killed"],
        History(Policy(selector=Selector.parse("job-name"))),
    )
    assert {record.namespace for record in records} == {"job-backoff"}


@pytest.mark.parametrize(
    ("text", "matches"),
    [("a=1", True), ("a==1,b", True), ("a!=1", False), ("c!=1", True), ("!c", True), ("!a", False),
     ("a in (1, 2),b notin (x)", True), ("a notin (1)", False), ("b=", True), ("", True)],
)  # fmt: skip
def test_selectors_work_as_kubectls_do(text, matches):
    assert Selector.parse(text).matches({"a": "1", "b": ""}) is matches


def test_memory_is_flat_as_pods_come_and_go():
    pods, remembered = (200_000, REMEMBERED_GONE) if IS_LONG else (2000, 100)
    source = watch_lines("success")
    lines = [of_kind(source, "Pod")[-1], of_kind(source, "Job")[-1], of_kind(source, "Event")[-2]]
    lines.append(lines[-1] | {"type": "DELETED"})
    ids = [line["object"]["metadata"]["uid"][:12] for line in lines[:3]]
    ids += [lines[0]["object"]["status"]["containerStatuses"][0]["containerID"][13:25], "train"]
    history, saved, sizes = History(Policy(remembered_gone=remembered)), set(), []
    for number in range(1, pods + 1):
        own = edited(lines, {old: f"{kind}{number:011x}" for kind, old in enumerate(ids)})
        assert len(kinds(replay(own, history), "end")) == 1
        for key, value in history.take_changes().items():
            (saved.add if value else saved.discard)(key)
        if number in (pods // 4, pods):
            gc.collect()
            sizes.append((sys.getallocatedblocks(), len(saved)))
    print("allocated blocks and saved keys:", sizes)
    assert sizes[1][0] - sizes[0][0] < pods / 10
    assert sizes[1][1] == sizes[0][1]


def test_the_state_of_a_crash_looping_pod_does_not_grow_with_its_restarts():
    lines = of_kind(LINES["init-crashloop"], "Pod")
    line = next(each for each in lines if 'lastState": {"terminated' in json.dumps(each))
    history, sizes = History(Policy()), {}
    for restart in range(1, 401):
        [status] = line["object"]["status"]["initContainerStatuses"]
        status |= {"restartCount": restart, "containerID": f"containerd://{restart:064}"}
        status["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
        status["lastState"]["terminated"]["containerID"] = status["containerID"]
        assert kinds(observe(history, line), "exit")
        sizes[restart] = sum(len(value) for value in history.take_changes().values())
    assert sizes[400] < 1.05 * sizes[100]
