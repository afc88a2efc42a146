import asyncio
import json
import shutil

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import rewriter
from afterpod.archive.output_cursor import OutputReader
from afterpod.archive.write.committer import Committer
from support.product import afterpod, records
from support.replay import SCENARIOS
from support.sender import Receiver, pod_tag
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


def test_an_output_keeps_its_place_through_a_purge_and_compression(tmp_path):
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
    with opened(tmp_path) as writer:
        rewriter.compress(writer, next(layout.files(tmp_path)))
        assert asyncio.run(take(writer)) == ["unsent"]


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
