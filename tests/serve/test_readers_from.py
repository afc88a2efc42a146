"""`afterpod/readers-from`: what the writer notes, and whom the server then admits."""

import msgspec
import pytest
from msgspec.structs import replace

from afterpod.archive.read import namespace_readers
from afterpod.history.objects import Metadata, OwnerObject
from afterpod.runtime import times
from afterpod.sources.cluster.list_watch import Update
from afterpod.sources.cluster.namespace_watch import ANNOTATION, NamespaceWatch
from support.api_server import http_server, write_kubeconfig
from support.product import Daemon, eventually, free_port


def at(minute):
    return times.normalized(f"2020-01-01T00:{minute:02}:00Z")


def namespace(name, minute=0, readers=None):
    annotations = {ANNOTATION: readers} if readers else None
    fields = {"name": name, "uid": f"{name}@{minute}", "creation_timestamp": at(minute)}
    return OwnerObject(metadata=Metadata(**fields, annotations=annotations))


def started(root, minute, *existing):
    watch = NamespaceWatch(root)
    watch.apply(Update([(each, False) for each in existing]), at(minute))
    watch.apply(Update([], "1", {each.metadata.uid for each in existing}), at(minute))
    return watch


def see(watch, minute, changed, is_deleted=False):
    watch.apply(Update([(changed, is_deleted)], "2"), at(minute))


def noted(root, name="pr"):
    return [(e.created, e.deleted, e.readers_uid) for e in namespace_readers.load(root, name)]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "pr").mkdir()
    return tmp_path


def test_the_grant_stays_with_the_namespace_that_was_named(root):
    ours = namespace("pr", 1, "team")
    watch = started(root, 2, ours, namespace("team"))
    see(watch, 3, namespace("team"), is_deleted=True)
    see(watch, 4, namespace("team", 4))
    see(started(root, 5, ours, namespace("team", 4)), 6, ours, is_deleted=True)
    assert noted(root) == [(at(1), at(6), "team@0")]


def test_a_namespace_that_is_named_before_it_exists_gets_nothing(root):
    watch = started(root, 2, ours := namespace("pr", 1, "team"))
    see(watch, 3, namespace("team", 3))
    see(watch, 4, ours, is_deleted=True)
    assert noted(root) == [(at(1), at(4), None)]


@pytest.mark.parametrize(("team_created", "granted"), [(2, "team@2"), (5, None)])
def test_a_name_that_can_have_changed_hands_while_the_writer_was_down_gets_nothing(
    root, team_created, granted
):
    others = namespace("ci"), namespace("other-pr", 1, "ci")
    started(root, 3, *others, namespace("team", 2), namespace("pr", 1))
    started(root, 6, *others, namespace("team", team_created), namespace("pr", 1, "team"))
    assert noted(root) == [(at(1), None, granted)]


def test_a_namespace_can_name_a_younger_one(root):
    watch = started(root, 2, namespace("pr", 1))
    changes = namespace("team", 3), namespace("pr", 1, "team")
    watch.apply(Update([(each, False) for each in changes], "2"), at(4))
    assert noted(root) == [(at(1), None, "team@3")]


def test_removing_the_annotation_removes_the_grant(root):
    watch = started(root, 2, namespace("team"), namespace("pr", 1, "team"))
    see(watch, 3, namespace("pr", 1))
    assert noted(root) == []


def test_the_grant_ends_before_any_other_team_can_have_had_the_name(root):
    team, first, second = namespace("team"), namespace("pr", 1, "team"), namespace("pr", 7, "team")
    started(root, 2, team, first).apply(Update([], "2"), at(3))
    watch = started(root, 8, team, second)  # the writer was down meanwhile
    watch.apply(Update([(second, True), (namespace("pr", 9), False)], "3"), at(12))  # late
    assert noted(root) == [(at(1), at(3), "team@0"), (at(7), at(9), "team@0")]
    (root / "pr").rmdir()  # as retention does
    started(root, 20, team)
    assert not namespace_readers.path_of(root, "pr").exists()


def test_busy_namespaces_do_not_have_the_position_written_at_each_change(root):
    watch = started(root, 1, namespace("team"))
    position = root / namespace_readers.FOLDER / "position"
    see(watch, 1, namespace("other", 1))
    assert b"other" not in position.read_bytes()
    see(watch, 1, namespace("pr", 1, "team"))  # a grant is saved at once, and its position with it
    assert (noted(root), b"other" in position.read_bytes()) == ([(at(1), None, "team@0")], True)
    see(watch, 2, namespace("later", 2))
    assert b"later" in position.read_bytes()


def test_what_came_and_went_while_the_writer_was_down_is_replayed(root, tmp_path_factory):
    see(started(root, 1, namespace("team")), 2, namespace("other", 2))
    ours, successor = namespace("pr", 3, "team"), namespace("pr", 5)
    missed = [("ADDED", ours), ("DELETED", ours), ("DELETED", namespace("team"))]
    missed += [("ADDED", namespace("team", 4)), ("ADDED", successor), ("DELETED", successor)]

    def answer(request):
        if request.path != "/api/v1/namespaces":
            return 403, {}
        if request.fields.get("resourceVersion") != "2":
            return 200, None if "watch" in request.fields else {
                "metadata": {"resourceVersion": "3"}
            }
        for _, each in missed:
            each.metadata.resource_version = "3"
        events = [{"type": kind, "object": each} for kind, each in missed]
        return 200, msgspec.json.Encoder().encode_lines(events)

    with http_server(answer) as api:
        kubeconfig = write_kubeconfig(tmp_path_factory.mktemp("api") / "kubeconfig", api.url)
        listen = f"--listen=127.0.0.1:{free_port()}"
        with Daemon(root, "--watch-namespaces", "--kubeconfig", kubeconfig, listen):
            eventually(lambda: noted(root) == [(at(3), at(5), "team@0")])


def test_the_server_admits_the_readers_of_that_namespace_alone(server, get, remote):
    now = server.scene.time
    for name, second in (("ours", 10), ("theirs", 110)):
        pod = server.scene.pod(name, second, namespace="pr").start(second + 1)
        pod.prints(f"line of {name}", at=second + 2).exit(1, second + 3)
    server.scene.commit()
    readers = namespace_readers.Readers("1", now(0), "ml", "uid-of-ml", now(100))
    path = namespace_readers.path_of(server.archive, "pr")
    path.parent.mkdir()
    path.write_bytes(msgspec.json.encode([readers]))
    server.reviews.rights["successor"] = {"pr"}
    server.reviews.created = {"pr": now(105)}
    try:
        assert remote("ann", "logs", "-n", "pr", "--no-prefix").stdout == "line of ours\n"
        assert "ours" in remote("ann", "ls").stdout
        assert remote("successor", "logs", "--no-prefix").stdout == "line of theirs\n"
        assert get("/apis/archive.afterpod/v1?through=pr", "ann").body.startswith('{"value":"ml"}')
        assert get("namespaces/pr/archivedpods", "stranger").code == 403
        path.write_bytes(msgspec.json.encode([replace(readers, readers_uid="an earlier ml")]))
        assert get("namespaces/pr/archivedpods", "ann").code == 403
        path.write_text("damaged")
        assert get("namespaces/pr/archivedpods", "ann").code == 403
    finally:
        server.reviews.created = {}
        path.unlink()
