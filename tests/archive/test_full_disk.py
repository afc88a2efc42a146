"""A real full disk: a small tmpfs."""

import contextlib
import os
import subprocess
import sys

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import retention
from afterpod.archive.maintain.pending_gaps import PendingGaps
from support.product import afterpod, eventually
from support.replay import SCENARIOS
from support.sender import Receiver, Sender, message, pod_tag
from support.writing import backdate, ending, lines, opened

LINE = "x" * 1000


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if sys.platform != "linux" or os.geteuid() or subprocess.run(mount).returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "a tmpfs needs root on Linux"
        )
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leave=0):
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    os.truncate(disk / "filler", max((disk / "filler").stat().st_size - leave, 0))


def on(disk, *args):
    receiver = Receiver(disk / "archive", *args)
    receiver.log_path = disk.parent / "stderr"
    return receiver


@pytest.mark.parametrize("leave", [0, 100_000], ids=["state", "lines"])
def test_a_full_disk_gets_no_ack_and_no_partial_line_and_writing_resumes(small_disk, leave):
    with on(small_disk) as receiver, Sender(receiver.port) as sender:
        assert sender.deliver(pod_tag(), ["before"])
        fill(small_disk, leave)
        sender.socket.sendall(message(pod_tag(), [LINE] * 500, "during"))
        eventually(lambda: receiver.get("/healthz")[0] == 503)
        assert str(receiver.archive) in receiver.get("/readyz")[1]
        sender.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            sender.reply()
        (file,) = receiver.archive.glob("team/*")
        eventually(lambda: file.read_bytes().endswith(b'"before"}\n'))
        with Sender(receiver.port) as retry:
            retry.socket.sendall(message(pod_tag(), [LINE] * 500, "during"))
            (small_disk / "filler").unlink()
            assert retry.reply() == {"ack": "during"}
        assert receiver.get("/healthz") == (200, "ok\n")
    assert receiver.messages() == ["before", *[LINE] * 500]


def test_senders_are_pushed_back_and_memory_stays_bounded(small_disk):
    with on(small_disk) as receiver, contextlib.ExitStack() as stack:
        fill(small_disk)
        flood = message(pod_tag(), [LINE] * 1000) * 100
        for _ in range(4):
            with pytest.raises(TimeoutError):
                stack.enter_context(Sender(receiver.port, timeout=1)).socket.sendall(flood)
        assert receiver.peak_memory() < 120 << 20
        receiver.kill()


def test_it_starts_on_a_full_disk_by_expiring_old_files(small_disk):
    with opened(small_disk / "archive") as writer:
        writer.commit([lines("team", [LINE] * 3000)])
        PendingGaps(writer.root, writer.name)  # as every `run` does
    backdate(writer.root, "2026-01-01")
    fill(small_disk)
    with on(small_disk, "--min-free", "1Mi", "--max-age", "0") as receiver:
        receiver.deliver(pod_tag(), ["new"])
    assert receiver.messages() == ["new"]
    (gap,) = receiver.records("team", reason="min-free")
    assert gap["pods"] == ["train"]


def test_a_new_archive_on_a_full_disk_waits_for_room(small_disk):
    fill(small_disk)
    receiver = on(small_disk).start(until="No space left on device")
    try:
        assert receiver.get("/healthz")[0] == 503
        (small_disk / "filler").unlink()
        eventually(lambda: receiver.get("/readyz")[0] == 200)
        receiver.deliver(pod_tag(), ["new"])
    finally:
        receiver.stop()


def test_the_disk_never_fills_under_a_flood(small_disk):
    with on(small_disk, "--min-free", "3Mi") as receiver:
        for _ in range(120):
            receiver.deliver(pod_tag(), [os.urandom(500).hex() for _ in range(100)])
            assert os.statvfs(small_disk).f_bavail * os.statvfs(small_disk).f_frsize > 2 << 20
    assert "No space" not in receiver.log
    assert receiver.records("team", reason="min-free")


def test_an_import_onto_a_full_disk_fails_and_can_be_repeated(small_disk):
    command = "import", "--archive", small_disk / "archive", SCENARIOS / "oom-killed"
    afterpod(*command[:3], SCENARIOS / "success" / "watch.jsonl")
    fill(small_disk, leave=0)
    failed = afterpod(*command, check=False)
    assert failed.returncode == 1
    assert "cannot write" in failed.stderr
    (small_disk / "filler").unlink()
    assert "1 end" in afterpod(*command).stdout


def test_on_a_shared_disk_the_logs_of_a_node_that_is_gone_make_room(small_disk):
    root = small_disk / "archive"
    for name, count in (("gone", 3000), ("running", 1000)):
        with opened(root, name) as writer:
            writer.commit([lines(name, [LINE] * count), ending(name)])
    flags = "--min-free", "4Mi", "--expire-absent-writers"
    with opened(root, "running"), on(small_disk, *flags) as receiver:
        receiver.deliver(pod_tag(), ["new"])
    assert (len(receiver.messages("gone")), len(receiver.messages("running"))) == (0, 1000)
    assert len(receiver.records(kind="end")) == 2
    (gap,) = receiver.records(kind="gap")
    assert (gap["namespace"], gap["reason"], gap["pods"]) == ("gone", "min-free", ["train"])


def test_the_gaps_of_files_deleted_on_a_full_disk_survive_a_restart(small_disk):
    with on(small_disk, "--min-free", "1Mi") as receiver:
        receiver.deliver(pod_tag(), [os.urandom(500).hex() for _ in range(100)])
        # An open file keeps its blocks, so the disk stays full when it is deleted.
        with next(receiver.archive.glob("team/*.logs.*")).open():
            fill(small_disk)
            eventually(lambda: not list(receiver.archive.glob("team/*.logs.*")))
            receiver.kill()
    (small_disk / "filler").unlink()
    for _ in range(2):
        with receiver:
            receiver.deliver(pod_tag(), ["new"])
    (gap,) = receiver.records("team", kind="gap")
    assert (gap["reason"], gap["pods"]) == ("min-free", ["train"])


def test_a_file_stays_while_there_is_no_room_for_its_gap(small_disk):
    names = {f"team-{number}" for number in range(400)}
    with opened(small_disk / "archive", min_free=7 << 20) as writer:
        writer.commit([lines(name, ["x"]) for name in names])
        pending = PendingGaps(writer.root, writer.name)
        fill(small_disk)
        plan, gaps = retention.prepare(writer)
        retention.save_gaps(writer, plan, gaps, pending)
        retention.delete_files(writer, plan)
    left = {file.folder for file in layout.files(writer.root)}
    assert 0 < len(left) < len(names)
    assert {gap.namespace for gap in PendingGaps(writer.root, writer.name).gaps} == names - left
