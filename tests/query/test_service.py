"""The query service's limit on namespaces, and its warnings."""

import pytest

from afterpod.query.model import (
    Chunk,
    ForbiddenError,
    LogOptions,
    NotFoundError,
    PodRef,
    Scope,
    Target,
    WaitOptions,
)
from afterpod.query.service import QueryService

ALL = Scope()


def bound(root, *namespaces, **options):
    return QueryService([root], namespaces, warn=pytest.fail, **options)


@pytest.fixture
def root(scene):
    """Two teams on one node. The other team's pod has preempted ours."""
    scene.reader_started()
    other = scene.pod("secret", namespace="other").start().prints("secret line")
    other.event("Started", "secret event", 1)
    pod = scene.pod().start().prints("our line")
    pod.event("Preempted", f"Preempted by pod {other.uid} on node node-1", 5)
    pod.delete(6)
    pod.seal(1)
    scene.event({"kind": "Node", "name": "node-1", "namespace": None}, "Rebooted", "up", 3)
    volume = {"kind": "PersistentVolume", "name": "secret-pv", "namespace": None}
    scene.event(volume, "A", "b", 3, namespace="default")  # archived in _cluster
    scene.commit()
    return scene.root


def lines(service):
    return [line for batch in service.logs(None, ALL, LogOptions()).batches for line in batch.lines]


def not_found(service, name):
    with pytest.raises(NotFoundError) as raised:
        service.why(Target(name), Scope(namespace=("ml",)))
    return str(raised.value).partition("\n")[2]


def chunks(items):
    return [item for item in items if isinstance(item, Chunk)]


@pytest.mark.parametrize(
    "query",
    [
        lambda service: service.why(Target("train"), ALL).answer.notes,
        lines,
        lambda service: service.events(None, ALL),
        lambda service: list(service.ls(None, ALL)),
        lambda service: not_found(service, "secrex"),
        lambda service: not_found(service, "secret"),
        lambda service: service.namespaces(),
        lambda service: service.target_names(ALL),
        lambda service: service.names_with_logs(["ml", "other", "_cluster"]),
        lambda service: list(service.records("logs")),
        lambda service: chunks(service.export_history(None, ALL, follow=False)),
        lambda service: chunks(service.export_events("")),
    ],
)
def test_nothing_of_another_namespace_is_returned(root, query):
    def shows_other_team(service):
        text = repr(query(service))
        return "secret" in text or "other" in text

    assert shows_other_team(QueryService([root], warn=pytest.fail))
    assert not shows_other_team(bound(root, "ml", node_events=True))


@pytest.mark.parametrize("namespace", ["other", "_cluster", "absent"])
def test_a_filter_cannot_widen_the_limit(root, namespace):
    service, scope = bound(root, "ml", node_events=True), Scope(namespace=("ml", namespace))
    with pytest.raises(ForbiddenError, match=namespace):
        service.ls(None, scope)
    with pytest.raises(ForbiddenError):
        service.wait(Target("secret"), scope, WaitOptions(timeout=0))
    with pytest.raises(ForbiddenError):
        service.export_pods([PodRef("node-1", namespace, "secret", "u")], follow=False)


def test_no_namespaces_means_nothing(root):
    assert list(bound(root).ls(None, ALL)) == lines(bound(root)) == []


@pytest.mark.parametrize("node_events", [False, True])
def test_node_events_need_their_own_permission(root, node_events):
    service = bound(root, "ml", node_events=node_events)
    reasons = [event.reason for event in service.events(Target("train"), ALL)]
    assert ("Rebooted" in reasons) == node_events
    exported = repr(chunks(service.export_pods([PodRef("node-1", "ml", "train", "u")], False)))
    assert ("Rebooted" in exported) == node_events
    assert "secret-pv" not in exported


def test_a_hidden_reader_start_is_not_taken_for_a_missing_reader(scene):
    scene.reader_started()
    scene.pod().start().exit(0)
    scene.commit()
    *_, last = bound(scene.root, "ml").wait(
        Target("train"), ALL, WaitOptions(timeout=0), until_archived=True
    )
    assert last.result.reason == "timeout"


def test_warnings_go_to_the_caller_once_per_request(root, capsys):
    with next(root.glob("ml/*.events.jsonl")).open("ab") as file:
        file.write(b"not a record\n")
    warnings = []
    service = QueryService([root], warn=warnings.append)
    for count in (1, 2):
        assert list(service.ls(None, ALL))
        assert len(warnings) == count
    assert "has lines that are not records" in warnings[0]
    assert capsys.readouterr() == ("", "")
