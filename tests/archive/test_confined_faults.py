"""One bad folder, a removed state, or a huge chunk must not stop everything else."""

import asyncio
import os
import shutil
import subprocess
import sys
import time

import msgpack
import pytest

from afterpod.archive import layout
from afterpod.archive.write import committer as committing
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.writer import StateRemovedError
from afterpod.forward.framing import SLICE_ENTRIES, Framer, open_message
from afterpod.loglines import checksum_of
from support.node import Node
from support.product import AFTERPOD, eventually, records
from support.sender import Receiver, Sender, entry, message, pod_tag
from support.writing import backdate, lines, opened

# Root is bound by modes once it has given up the right to override them.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)


@pytest.mark.parametrize("mode", [0o555, 0o000], ids=oct)
def test_an_unwritable_folder_holds_up_only_its_namespace(tmp_path, mode):
    root = tmp_path / "archive"
    with opened(root) as writer:
        writer.commit([lines("bad", ["earlier"])])
    (root / "bad").chmod(mode)
    with Receiver(root, command=UNPRIVILEGED + AFTERPOD) as receiver, Sender(receiver.port) as one:
        one.socket.sendall(message(pod_tag("bad"), ["held"], "first"))
        assert one.deliver(pod_tag("good"), ["stored"])  # on the same connection, and first
        status, report = receiver.get("/healthz")
        assert (status, "namespace bad" in report) == (200, True)
        assert 'afterpod_failing{part="namespace"} 1.0' in receiver.get("/metrics")[1]
        (root / "bad").chmod(0o750)
        assert one.reply() == {"ack": "first"}
        eventually(lambda: "namespace bad" not in receiver.get("/healthz")[1])
    assert receiver.messages() == ["earlier", "held", "stored"]
    assert receiver.records(kind="gap") == []


def test_no_position_is_committed_ahead_of_held_records(tmp_path, monkeypatch):
    monkeypatch.setattr(committing, "BLOCKED_RETRY_SECONDS", 0.01)

    def batch(text, *namespaces):
        made = None
        for namespace in namespaces:
            made = lines(namespace, [text], batch=made)
            made.set_position(f"at/{namespace}", text.encode(), namespace)
        made.positions["at/watch"] = text.encode()
        return made

    async def write(writer):
        committer = Committer(writer)
        running = asyncio.create_task(committer.run())
        mixed = committer.submit(batch("1", "bad", "good", "worse"))
        await committer.commit(batch("2", "good"))
        assert (writer.positions("at/"), mixed.done()) == ({"at/good": b"2"}, False)
        (tmp_path / "bad").unlink()
        await committer.room(folder="bad")
        await committer.commit(batch("3", "good"))
        assert writer.positions("at/") == {"at/good": b"3", "at/bad": b"1"}
        (tmp_path / "worse").unlink()
        await committer.drained()
        assert (writer.positions("at/watch"), mixed.done()) == ({"at/watch": b"3"}, True)
        running.cancel()

    with opened(tmp_path) as writer:
        for name in ("bad", "worse"):
            (tmp_path / name).touch()  # not a folder
        asyncio.run(asyncio.wait_for(write(writer), 60))
    assert [record["message"] for record in records(tmp_path)] == ["1", "1", "2", "3", "1"]


def test_chunks_for_a_blocked_folder_do_not_fill_the_memory(tmp_path):
    with Receiver(tmp_path / "archive") as receiver, Sender(receiver.port) as sender:
        (receiver.archive / "bad").touch()
        for number in range(30):
            sender.socket.sendall(message(pod_tag("bad"), ["x" * 10**6], str(number)))
        assert sender.deliver(pod_tag("good"), ["stored"])
        assert receiver.drops("folder-blocked") >= 15
        receiver.kill()


def test_a_writer_whose_private_folder_is_removed_exits_and_can_start_again(tmp_path):
    receiver = Receiver(tmp_path / "archive")
    with receiver, Sender(receiver.port) as sender:
        assert sender.deliver(pod_tag(), ["before"])
        shutil.rmtree(receiver.archive / ".afterpod")
        assert not sender.deliver(pod_tag(), ["refused"])
        assert receiver.process.wait(30) == 1
    assert "was removed or replaced" in receiver.log
    assert "Traceback" not in receiver.log
    with receiver:
        receiver.deliver(pod_tag(), ["after"])
    assert receiver.messages() == ["before", "after"]


@pytest.mark.parametrize("name", ["main.lock", "state/main/state.db"])
def test_nothing_is_committed_once_the_lock_or_the_state_is_replaced(tmp_path, name):
    with opened(tmp_path) as writer:
        path = tmp_path / ".afterpod" / name
        shutil.copy(path, tmp_path / "restored")
        (tmp_path / "restored").replace(path)
        with pytest.raises(StateRemovedError):
            writer.commit([lines("team", ["refused"])])
    assert records(tmp_path) == []


def test_a_large_chunk_that_was_stored_in_part_is_completed_exactly_once(tmp_path):
    def chunk(namespaces):
        return msgpack.packb(["kube", b"".join(map(entries, namespaces)), {"chunk": "large"}])

    def entries(namespace):
        pod = {"namespace_name": namespace, "pod_name": "train", "container_name": "main"}
        return msgpack.packb(entry({"log": "x" * (5 << 20), "kubernetes": pod}))

    receiver = Receiver(tmp_path / "archive")
    with receiver, Sender(receiver.port) as sender:
        (receiver.archive / "second").touch()
        sender.socket.sendall(chunk(["first", "second"]))
        eventually(lambda: "namespace second" in receiver.log)
        receiver.deliver(pod_tag(), ["a later commit"])
        assert receiver.messages("first")
        receiver.kill()
    (receiver.archive / "second").unlink()
    with receiver, Sender(receiver.port) as sender:
        sender.socket.sendall(chunk(["first", "second"]))
        assert sender.reply() == {"ack": "large"}
    assert [len("".join(receiver.messages(name))) for name in ("first", "second")] == [5 << 20] * 2


@pytest.mark.parametrize("options", [[], [{"chunk": "id"}]])
@pytest.mark.parametrize("read_bytes", [1, 9, 4096, 70_000, 10**6])
def test_long_packed_entries_are_framed_however_they_arrive(read_bytes, options):
    entries = b"\x01" * (SLICE_ENTRIES * 2 + 5)
    stream = (msgpack.packb(["tag", entries, *options]) + b"\xc0") * 2
    framer = Framer()
    reads = (stream[at : at + read_bytes] for at in range(0, len(stream), read_bytes))
    found = [open_message(frame) for data in reads for frame in framer.feed(data)]
    assert [(each.entries, bool(each.ack)) for each in found] == [(entries, bool(options))] * 2
    assert not framer.buffered


@pytest.mark.skipif(sys.platform != "linux", reason="--node-logs needs Linux")
def test_a_node_reader_goes_on_with_other_namespaces_and_loses_nothing_in_a_kill(tmp_path):
    node = Node(tmp_path)
    bad, good = node.start(namespace="bad"), node.start(namespace="good")
    node.archive.mkdir()
    (node.archive / "bad").touch()
    for run in (bad, good):
        run.print("one")
    with node.daemon() as daemon:
        good.wait_for(daemon, ["one"])
        for run in (bad, good):
            run.print("two")
            run.remove()
        eventually(lambda: good.verdicts(daemon))
        daemon.kill()
    (node.archive / "bad").unlink()
    with daemon:
        eventually(lambda: bad.verdicts(daemon))
    assert (bad.messages(daemon), good.messages(daemon)) == (["one", "two"], ["one", "two"])
    times = [line["time"].encode() for line in daemon.records("good", kind="log")]
    assert [seal["checksum"] for seal in daemon.records("good", kind="seal")] == [
        checksum_of(times)
    ]


def test_an_unwritable_folder_gets_no_false_gap_and_the_others_still_expire(tmp_path):
    root = tmp_path / "archive"
    with opened(root) as writer:
        writer.commit([lines("bad", ["x" * 10**6] * 5), lines("old", ["expires"])])
    backdate(root, "2020-01-01", "old")
    (root / "bad").chmod(0o555)
    flags = "--max-size", "4Mi", "--max-age", "90d"
    with Receiver(root, *flags, command=UNPRIVILEGED + AFTERPOD) as receiver:
        receiver.deliver(pod_tag("good"), ["stored"])
        eventually(lambda: not list(root.glob("old/*")))
        assert "the folder of bad" in receiver.get("/healthz")[1]
    (root / "bad").chmod(0o750)
    assert (len(receiver.messages()), receiver.records(kind="gap")) == (6, [])


def test_an_unreadable_file_expires_with_a_gap_for_its_day(tmp_path):
    root = tmp_path / "archive"
    with opened(root) as writer:
        writer.commit([lines("bad", ["x" * 10**6] * 5), lines("old", ["expires"])])
    backdate(root, "2020-01-01", "old")
    (unreadable,) = layout.files(root, ["bad"])
    unreadable.path.chmod(0)
    flags = "--max-size", "4Mi", "--max-age", "90d"
    with Receiver(root, *flags, command=UNPRIVILEGED + AFTERPOD) as receiver:
        receiver.deliver(pod_tag("good"), ["stored"])
    assert receiver.messages() == ["stored"]
    (gap,) = receiver.records("bad", kind="gap")
    assert (gap["from"][:10], gap["to"][:10], "pods" in gap) == (*[unreadable.day] * 2, False)


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
def test_a_file_that_cannot_be_deleted_is_reported_and_the_others_still_expire(tmp_path):
    root = tmp_path / "archive"
    with opened(root) as writer:
        writer.commit([lines("bad", [os.urandom(500_000).hex() for _ in range(9)])])
        writer.commit([lines("old", ["expires"])])
    backdate(root, "2020-01-01", "old")
    (stuck,) = layout.files(root, ["bad"])
    subprocess.run(["gzip", stuck.path], check=True)
    for path in (stuck.other_form.path, stuck.path.parent):
        os.chown(path, 1234, -1)
        path.chmod(0o1777)  # in a sticky folder, only a file's owner may delete it
    os.utime(stuck.other_form.path, (time.time() + 600,) * 2)  # so that it goes by size, not age
    flags = "--max-size", "4Mi", "--max-age", "10s"  # a pass every two seconds
    with Receiver(root, *flags, command=UNPRIVILEGED + AFTERPOD) as receiver:
        eventually(lambda: f"cannot delete {stuck.path}" in receiver.get("/healthz")[1])
        receiver.deliver(pod_tag("good"), ["stored"])
        assert not list(root.glob("old/*"))
        os.chown(stuck.other_form.path, 0, -1)
        eventually(lambda: "cannot delete" not in receiver.get("/healthz")[1])
        assert len(receiver.records("bad", kind="gap")) == 1
    assert receiver.messages("bad") == []
