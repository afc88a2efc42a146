import asyncio
import json
import os
import pty
import shutil
import sys
from types import SimpleNamespace

import pytest

from afterpod.archive import disk, layout
from afterpod.archive.maintain import purger, rewriter, state_purge
from afterpod.archive.output_cursor import OutputReader
from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import Committer
from afterpod.query.logs import spans
from afterpod.query.model import LogOptions, Target
from afterpod.query.service import QueryService
from afterpod.remote.exec_client import ExecClient
from afterpod.runs.scope import Scope
from afterpod.runtime import times
from support.api_server import pod_watch
from support.product import Daemon, afterpod, eventually, free_port, records
from support.replay import SCENARIOS
from support.scenes import Scene, ask, compress
from support.sender import UID, Receiver, pod_tag
from support.writing import lines, opened


@pytest.fixture
def archive(tmp_path):
    """Logs come first, so their lines have no workload; and they are compressed."""
    root = tmp_path / "archive"
    folders = [SCENARIOS / name for name in ("job-backoff", "oom-killed", "preemption")]
    afterpod("import", "--archive", root, *(folder / "logs" for folder in folders))
    afterpod("import", "--archive", root, *(folder / "watch.jsonl" for folder in folders))
    with opened(root, "import") as writer:
        writer.commit([lines("job-backoff", ["a bystander"], "other")])
        for file in layout.files(root):
            if (file.family, file.number) == ("logs", 1):
                rewriter.compress(writer, file)
    return root


@pytest.mark.parametrize(
    ("args", "goes"),
    [
        (["job/train"], lambda r: r["namespace"] == "job-backoff" and r.get("pod") != "other"),
        (
            ["-l", "job-name=train"],
            lambda r: r["namespace"] == "job-backoff" and r.get("pod") != "other",
        ),
        (["-n", "oom-killed"], lambda r: r["namespace"] == "oom-killed"),
        (
            ["pod/train", "-n", "preemption"],
            lambda r: (r["namespace"], r.get("pod")) == ("preemption", "train"),
        ),
    ],
    ids=["workload", "labels", "namespace", "pod"],
)
def test_purge_removes_just_its_subject(archive, args, goes):
    before = records(archive)
    count = sum(map(goes, before))
    assert (
        f"would remove {count} records"
        in afterpod("purge", "--archive", archive, "--dry-run", *args).stdout
    )
    assert records(archive) == before
    assert f"removed {count} records" in afterpod("purge", "--archive", archive, *args).stdout
    assert records(archive) == [record for record in before if not goes(record)]
    assert afterpod("purge", "--archive", archive, *args).stdout == "nothing to remove\n"
    assert "rebuilt the index of 0" in afterpod("verify", "--archive", archive).stdout


@pytest.mark.parametrize(
    "args", [[], [""], ["", "-n", "team"], ["-l", "", "-n", "team"], ["-n", "../x"]]
)
def test_purge_never_guesses(tmp_path, args):
    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["kept"])])
    done = afterpod(
        "purge", "--archive", tmp_path, *args, check=False, env={"AFTERPOD_NAMESPACE": "team"}
    )
    assert done.returncode == 2
    assert len(records(tmp_path)) == 1


def test_purge_and_verify_work_beside_a_running_writer(tmp_path):
    with Receiver(tmp_path / "archive") as receiver:
        for pod in ("secret", "public"):
            receiver.deliver(pod_tag(pod=pod, uid=f"uid-{pod}"), [pod])
        afterpod("purge", "--archive", receiver.archive, "secret")
        receiver.deliver(pod_tag(pod="public", uid="uid-public"), ["later"])
        afterpod("verify", "--archive", receiver.archive)
        receiver.deliver(pod_tag(pod="public", uid="uid-public"), ["last"])
        receiver.kill()
    with receiver:
        assert receiver.messages() == ["public", "later", "last"]
    assert not any(
        b"secret" in path.read_bytes() for path in receiver.archive.rglob("*") if path.is_file()
    )


def holders_of(text, root):
    return [path.name for path in root.rglob("*") if path.is_file() and text in path.read_bytes()]


@pytest.mark.parametrize("source", ["variable", "config"])
def test_an_until_that_was_not_typed_still_limits_a_purge(tmp_path, source):
    root, config = tmp_path / "archive", tmp_path / "config.yaml"
    with Scene(root, start=times.shifted(times.now(), -40 * 86400)) as scene:
        scene.pod("old").prints("old")
        scene.pod("fresh", at=39 * 86400).prints("fresh", at=39 * 86400)
    config.write_text("until: 30d")
    env = {"AFTERPOD_UNTIL": "30d"} if source == "variable" else {"AFTERPOD_CONFIG": str(config)}
    assert "limits this purge" in ask(root, "purge", "-n", "ml", env=env).stderr
    assert {record["pod"] for record in records(root)} == {"fresh"}


@pytest.mark.parametrize(("name", "value"), [("UNTIL", "2020-01-01"), ("DRY_RUN", "true")])
def test_a_variable_that_limits_a_purge_reaches_the_pod(tmp_path, monkeypatch, name, value):
    def exec_in(pod, words, *flags):
        """Like kubectl, it passes on nothing of the caller's environment."""
        return ["env", "-i", *(sys.executable if word == "python" else word for word in words[1:])]

    with opened(tmp_path) as writer:
        writer.commit([lines("ml", ["kept"])])
    client = ExecClient(SimpleNamespace(exec_in=exec_in), "kubectl afterpod")
    monkeypatch.setenv(f"AFTERPOD_{name}", value)
    assert client.run(None, ["purge", f"--archive={tmp_path}", "-n", "ml"]) == 0
    assert len(records(tmp_path)) == 1


@pytest.mark.parametrize("target", [["train"], ["-l", "app=x"]])
def test_a_target_in_several_namespaces_is_refused(tmp_path, target):
    with Scene(tmp_path) as scene:
        for namespace in ("team-a", "team-b", "team-c"):
            scene.pod(namespace=namespace, labels={"app": "x"}).prints("text")
    before = records(tmp_path)
    assert "team-a, team-b, team-c" in ask(tmp_path, "purge", "--yes", *target, status=2).stderr
    assert records(tmp_path) == before
    ask(tmp_path, "purge", *target, "-n", "team-a")
    assert {record["namespace"] for record in records(tmp_path)} == {"team-b", "team-c"}
    ask(tmp_path, "purge", *target, "--all-namespaces")
    assert records(tmp_path) == []


def test_a_target_in_several_clusters_is_refused(tmp_path):
    for cluster in ("east", "west"):
        with Scene(tmp_path, cluster, cluster) as scene:
            scene.pod().prints("text")
    assert "east, west" in ask(tmp_path, "purge", "train", "-n", "ml", status=2).stderr
    ask(tmp_path, "purge", "train", "--cluster", "east")
    assert {record["cluster"] for record in records(tmp_path)} == {"west"}


@pytest.mark.parametrize(
    ("flags", "typed", "code"), [([], b"\n", 2), ([], b"y\n", 0), (["--yes"], b"", 0)]
)
def test_on_a_terminal_purge_shows_what_it_will_remove_and_asks(tmp_path, flags, typed, code):
    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["text"])])
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(typed)
        done = afterpod(
            "purge", "--archive", tmp_path, "-n", "team", *flags, stdin=stdin, check=False
        )
    assert done.returncode == code
    assert ("would remove 1 records" in done.stderr) == (not flags)
    assert len(records(tmp_path)) == (code != 0)


def test_purge_leaves_no_text_in_a_damaged_line_or_a_temporary_file(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("ml", ["password 1", "password 2"]), lines("ml", ["kept"], "other")])
    (file,) = layout.files(tmp_path)
    disk.temporary_path(file.other_form.path).write_bytes(file.path.read_bytes())
    file.path.write_bytes(b"?" + file.path.read_bytes()[1:])
    assert f"{file.path} is damaged" in ask(tmp_path, "purge", "train", status=1).stderr
    assert holders_of(b"password", tmp_path) == []
    assert ask(tmp_path, "logs", "other").stdout == "kept\n"
    ask(tmp_path, "verify", status=1)


def import_failures(root, *flags):
    """Import two pods whose termination messages are their names, spelt backwards."""
    seen = []

    def see(pod, *_):
        pod["metadata"]["resourceVersion"] = str(len(seen) + 1)
        seen.append(json.dumps({"type": "MODIFIED", "object": pod}))

    with Scene(root.with_name("staged")) as scene:
        scene.see = see
        for name in ("secret", "public"):
            scene.pod(name).start().exit(1, message=name[::-1] * 1000)
    (saved := root.with_name("watch.jsonl")).write_text("\n".join(seen) + "\n")
    ask(root, "import", saved, *flags)


@pytest.mark.parametrize("args", [["secret"], ["-n", "ml"], ["--until", "0"]])
def test_purge_leaves_no_text_in_a_stopped_writers_state(tmp_path, args):
    root = tmp_path / "archive"
    import_failures(root)
    assert "state.db" in holders_of(b"terces", root)
    assert ask(root, "purge", *args).stderr == ""
    assert holders_of(b"terces", root) == []
    assert ("state.db" in holders_of(b"cilbup", root)) == (args == ["secret"])
    assert ask(root, "import", tmp_path / "watch.jsonl").stdout == "nothing new to add\n"


def test_a_running_writer_removes_purged_text_from_its_state_wherever_that_is(tmp_path):
    root, flags = tmp_path / "archive", ["--writer", "main", "--state-dir", tmp_path / "state"]
    import_failures(root, *flags)
    assert "at its next start" in ask(root, "purge", "public").stderr
    with Receiver(root, *flags):
        assert holders_of(b"cilbup", tmp_path / "state") == []
        assert holders_of(b"terces", tmp_path / "state")
        assert ask(root, "purge", "secret").stderr == ""
        assert holders_of(b"terces", root) == holders_of(b"terces", tmp_path / "state") == []


def test_purged_text_that_a_writer_has_in_memory_is_not_stored_again(tmp_path, monkeypatch):
    monkeypatch.setattr(state_purge, "WAIT_SECONDS", 0)
    root = tmp_path / "archive"
    import_failures(root)
    with opened(root, "import") as writer:
        in_memory = writer.positions("pod/")
        assert "as soon as it can" in ask(root, "purge", "secret").stderr
        state_purge.answer_request(root, "import", writer.edit_state)
        writer.commit([lines("ml", ["later"], batch=Batch(positions=in_memory))])
        assert holders_of(b"terces", root) == []


@pytest.mark.parametrize("form", ["plain", "compressed", "compressed meanwhile"])
def test_a_purge_takes_no_line_from_a_running_query_of_another_pod(tmp_path, monkeypatch, form):
    monkeypatch.setattr(spans, "MAX_OPEN_FILES", 1)
    texts = [f"{number:04d} {'x' * 300}" for number in range(1800)]
    for part in (texts[:900], texts[900:]):
        with opened(tmp_path) as writer:
            writer.commit([lines("ml", [text], pod) for text in part for pod in ("a", "keep", "b")])
    if form == "compressed":
        compress(tmp_path)
    service = QueryService([tmp_path], warn=pytest.fail)
    batches = service.logs(Target("keep"), Scope(), LogOptions()).batches
    found = list(next(batches).lines)
    assert len(found) < 900
    for pod in "ab":
        list(purger.purge(tmp_path, purger.PurgeSelection("ml", {pod}), dry_run=False))
    if form == "compressed meanwhile":
        compress(tmp_path)
    found += [line for batch in batches for line in batch.lines]
    assert [line.message for line in found] == texts


def delete_index(root):
    shutil.rmtree(root / ".afterpod" / "index")


def move_list_as_earlier_releases_had_it(root):
    current, in_index = next(layout.files(root)).purged_ranges_paths
    current.rename(in_index)
    with opened(root):
        delete_index(root)


def damage_list(root):
    next(layout.files(root)).purged_ranges_paths[0].write_bytes(bytes(20))


@pytest.mark.parametrize(
    ("mishap", "repeated"),
    [(delete_index, []), (move_list_as_earlier_releases_had_it, []), (damage_list, ["sent"])],
)
def test_an_output_skips_nothing_after_a_purge_and_compression(tmp_path, mishap, repeated):
    async def take(writer):
        committer = Committer(writer)
        committing = asyncio.create_task(committer.run())
        follower = OutputReader(committer, "out", ["logs"])
        portion = await asyncio.wait_for(follower.next(), 30)
        await follower.advance(portion)
        committing.cancel()
        return [json.loads(line)["message"] for line in portion.data.splitlines()]

    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["sent"]), lines("team", ["x", "y"], "unwanted")])
        assert asyncio.run(take(writer)) == ["sent", "x", "y"]
        writer.commit([lines("team", ["z"], "unwanted"), lines("team", ["unsent"])])
    afterpod("purge", "--archive", tmp_path, "unwanted")
    mishap(tmp_path)
    with opened(tmp_path) as writer:
        rewriter.compress(writer, next(layout.files(tmp_path)))
        assert asyncio.run(take(writer)) == [*repeated, "unsent"]


def test_verify_rebuilds_a_missing_damaged_or_foreign_index(archive):
    def contents():
        return {path: sorted(path.read_bytes()[9:].split(b"\t")) for path in archive.rglob("*.idx")}

    good = contents()
    first, second, third, fourth, *_ = sorted(good)
    first.unlink()
    second.write_bytes(second.read_bytes().replace(b"train", b"brain"))
    shutil.copy(fourth, third)
    assert "rebuilt the index of 3" in afterpod("verify", "--archive", archive).stdout
    assert contents() == good


def test_verify_names_each_damaged_file_and_changes_none(archive):
    (events,), (logs,) = archive.glob("oom-killed/*.events.jsonl"), archive.glob("preemption/*.gz")
    events.write_bytes(events.read_bytes().replace(b'"kind":"pod"', b'"kind":pod', 1) + b'{"ti')
    logs.write_bytes(logs.read_bytes()[:-20])
    before = events.read_bytes(), logs.read_bytes()
    done = afterpod("verify", "--archive", archive, check=False)
    assert done.returncode == 1
    assert f"{events}:1: not a record" in done.stdout
    assert f"{events}: its last line is unfinished" in done.stdout
    assert f"{logs} is damaged" in done.stdout
    assert (events.read_bytes(), logs.read_bytes()) == before


def test_verify_lists_a_folder_no_more_often_for_more_files(tmp_path, monkeypatch):
    def listings_for(count):
        root = tmp_path / str(count)
        with opened(root, max_size=20) as writer:
            for _ in range(count):
                writer.commit([lines("team", ["a file of its own"])])
            delete_index(root)
            listed.clear()
            assert f"in {count} files" in ask(root, "verify").stdout
        return len(listed)

    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    assert listings_for(3) == listings_for(12)


def test_the_end_of_a_purged_pod_does_not_quote_its_termination_message(tmp_path):
    failed = {"exitCode": 1, "reason": "Error", "message": "terces", "finishedAt": times.now()}
    status = {"name": "main", "containerID": "cri-o://1", "state": {"terminated": failed}}
    pod = {
        "metadata": {"name": "a", "namespace": "ml", "uid": UID, "creationTimestamp": times.now()},
        "spec": {"restartPolicy": "Never", "containers": [{"name": "main"}, {"name": "helper"}]},
        "status": {"phase": "Running", "containerStatuses": [status]},
    }
    root, kubeconfig = tmp_path / "archive", tmp_path / "config"
    flags = "--kubeconfig", kubeconfig, "--listen", f"127.0.0.1:{free_port()}"
    with pod_watch(kubeconfig) as send, Daemon(root, *flags):
        send(pod)
        eventually(lambda: records(root, kind="exit"))
        assert ask(root, "purge", "a").stderr == ""
        send(pod | {"status": {"phase": "Failed", "containerStatuses": [status]}})
        eventually(lambda: records(root, kind="end"))
    assert holders_of(b"terces", root) == []
