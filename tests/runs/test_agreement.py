"""Every command has the same idea of a run's pods, and of whether it failed."""

import pytest

from afterpod.loglines import Line, Origin, encode_each
from afterpod.query.model import ListOptions, Scope, Target, WaitOptions
from afterpod.query.service import QueryService
from afterpod.server.ui.pod_lists import list_values
from afterpod.server.ui.urls import Parameters
from afterpod.sources.table_upkeep import failed_among
from support.product import records
from support.replay import SCENARIOS
from support.scenes import Scene, ask

RECORDINGS = sorted([*SCENARIOS.glob("[a-z]*/"), *SCENARIOS.parent.glob("*/*/input/")])


def pods_of(rows):
    return {(row.pod, row.uid) for row in rows if row.uid}


def check_run(root, service, target, rows):
    scope = Scope(namespace=(rows[0].namespace,))
    answer = service.why(target, scope).answer
    own = [r for r in rows if not target.kind or r.workload_uid == answer.uid or not answer.uid]
    assert pods_of(answer.pods) == pods_of(own)
    assert pods_of(service.ls(target, scope)) == pods_of(rows)
    failed = {row.uid for row in own if row.has_failed}
    assert {uid for group in answer.groups for uid in group.uids} == failed - {None}
    listed = service.ls(target, scope, ListOptions(only_failed=True))
    assert pods_of(listed) == pods_of(row for row in rows if row.has_failed)
    # A task that was aborted, or a run deleted before it had a pod, is listed as no failure.
    if (answer.cause or answer.trouble) not in (None, "succeeded", "deleted"):
        assert failed
    if not target.kind and len(rows) > 1:
        return  # `wait` and an outcome are about one pod of a name, and `why` about all
    *_, last = service.wait(target, scope, WaitOptions(timeout=0))
    assert last.result.report.answer.cause == answer.cause
    assert pods_of(last.result.report.answer.pods) == pods_of(own)
    about = {"workload": str(target), "workload_uid": answer.uid}
    for outcome in records(root, kind="outcome", **(about if target.kind else {"uid": own[0].uid})):
        assert outcome["cause"] == answer.cause
        assert sum(outcome["pod_counts"].values()) == len(answer.pods)


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: "/".join(path.parts[-3:]))
def test_all_agree(recording, tmp_path):
    ask(tmp_path, "import", recording)
    service = QueryService([tmp_path], warn=pytest.fail)
    rows = list(service.ls(None, Scope()))
    assert rows
    by_target = {}
    for row in rows:
        target = Target.parse(row.workload) if row.workload else Target(row.pod)
        by_target.setdefault((target, row.namespace), []).append(row)
    for (target, _), own in by_target.items():
        check_run(tmp_path, service, target, own)

    everything = Parameters({"since": "all"})
    failed = [row for row in rows if row.has_failed]
    assert pods_of(list_values(service, everything, "/pods")["items"]) == pods_of(rows)
    cards = list_values(service, everything, "/")["items"]
    on_cards = [row for card in cards for run in card.runs for row in run.rows]
    assert (pods_of(on_cards), len(on_cards)) == (pods_of(failed), len(failed))

    for namespace in {row.namespace for row in rows}:
        here = [row for row in rows if row.namespace == namespace and row.uid]
        kept = failed_among(tmp_path, namespace, {row.pod for row in here}).ids
        expected = [row.has_failed or row.restarts > 0 for row in here]
        assert [row.uid in kept for row in here] == expected

    (target, namespace), purged = max(by_target.items(), key=lambda item: len(item[1]))
    ask(tmp_path, "purge", target, "-n", namespace)
    assert pods_of(service.ls(None, Scope())) == pods_of(rows) - pods_of(purged)
    assert not {r.get("uid") for r in records(tmp_path)} & {uid for _, uid in pods_of(purged)}


def test_a_new_container_after_a_pods_end_is_another_pods(tmp_path):
    with Scene(tmp_path) as scene:
        scene.pod("web-0").start().exit(0)  # and its deletion is not seen
        origin = Origin("ml", "web-0", container="main", container_id="b" * 12)
        scene.batch.add_lines(encode_each(origin, [Line(scene.time(3600), "the second one")]))
    service = QueryService([tmp_path], warn=pytest.fail)
    for pods in (service.ls(None, Scope()), service.why(Target("web-0"), Scope()).answer.pods):
        assert [pod.cause for pod in pods] == ["succeeded", None]
