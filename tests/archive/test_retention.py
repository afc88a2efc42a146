"""Rotation, compression and expiry."""

import asyncio
import os
import subprocess
import time

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import retention, saved_limits
from afterpod.archive.maintain.retention_status import RetentionStatus
from afterpod.archive.output_cursor import OutputReader
from afterpod.archive.read.file_reader import FileReader
from afterpod.archive.write.committer import Committer
from afterpod.archive.write.writer_settings import NamespaceRule, RetentionSettings
from afterpod.runtime import times
from support.product import eventually, free_port, records
from support.scenes import ask
from support.sender import Receiver, pod_tag
from support.writing import backdate, disk_use, ending, expire, lines, opened

LINE = "x" * 1000
DAY = 86400


def noise(count):
    """Lines that compress only by half."""
    return [os.urandom(500).hex() for _ in range(count)]


def days_ago(days):
    return times.shifted(times.now(), -86400 * days)[:10]


def names(root, namespace):
    return sorted(path.name for path in (root / namespace).iterdir())


def send_one_portion(writer, output):
    async def send():
        committer = Committer(writer)
        committing = asyncio.create_task(committer.run())
        reader = OutputReader(committer, output, ["logs"])
        await reader.advance(await reader.next())
        committing.cancel()

    asyncio.run(send())


def test_files_rotate_by_day_and_size_and_never_go_back(tmp_path, monkeypatch):
    with opened(tmp_path, max_size=20 * 1000) as writer:
        for day, text in (("01", "a"), ("01", LINE), ("01", "b"), ("02", "c"), ("01", "d")):
            now = times.from_text(f"2026-03-{day}T00:00:00Z")
            monkeypatch.setattr(time, "time_ns", lambda now=now: now)
            writer.commit([lines("team", [text])])
    assert names(tmp_path, "team") == [
        "2026-03-01.main.0001.logs.jsonl",
        "2026-03-01.main.0002.logs.jsonl",
        "2026-03-02.main.0001.logs.jsonl",
    ]
    assert [record["message"] for record in records(tmp_path)] == ["a", LINE, "b", "c", "d"]


def test_older_logs_are_compressed_for_zcat_and_the_index_still_seeks(tmp_path):
    root = tmp_path / "archive"
    for age in (2, 1):
        with opened(root) as writer:
            for pod in ("first", "second", "third"):
                writer.commit([lines(f"age-{age}", [LINE] * 600, pod), ending(f"age-{age}", pod)])
        backdate(root, days_ago(age), f"age-{age}")
    (plain,) = root.glob("age-2/*.logs.jsonl")
    before = plain.read_bytes()
    with Receiver(root):
        eventually(lambda: list(root.glob(".afterpod/index/age-2/*.gz.idx")))
    assert [name[21:] for name in names(root, "age-2")] == ["events.jsonl", "logs.jsonl.gz"]
    assert [name[21:] for name in names(root, "age-1")] == ["events.jsonl", "logs.jsonl"]
    assert subprocess.check_output(["gzip", "-dc", f"{plain}.gz"]) == before
    assert subprocess.check_output(["zgrep", "-c", "second", f"{plain}.gz"]) == b"600\n"
    with FileReader(layout.files_in(root, "age-2")[-1]) as reader:
        found = b"".join(
            data for _, data in reader.read(lambda block: "second" in block.each_key())
        )
    assert found.count(b'"pod":"second"') == 600
    assert len(found) < len(before) * 0.7


@pytest.mark.parametrize("expires_others", [False, True])
def test_age_expires_files_without_a_gap_and_spares_running_writers(tmp_path, expires_others):
    root = tmp_path / "archive"
    for name in ("main", "gone", "import", "running"):
        with opened(root, name) as writer:
            writer.commit([lines("old", [name]), lines("recent", [name])])
    backdate(root, days_ago(9), "old")
    backdate(root, days_ago(6), "recent")
    flags = ["--expire-absent-writers"] * expires_others
    with (
        opened(root, "running"),
        Receiver(root, "--max-age", "7d", "--plain-days", 9, *flags) as receiver,
    ):
        receiver.deliver(pod_tag(), ["lines are taken only after the first pass"])
    assert receiver.messages("old") == ["gone"] * (not expires_others) + ["import", "running"]
    assert len(receiver.messages("recent")) == 4
    assert receiver.records(kind="gap") == []


def test_a_noisy_namespace_pushes_out_only_its_own_logs_and_leaves_gaps(tmp_path):
    root, budget = tmp_path / "archive", 8 << 20
    with opened(root) as writer:
        writer.commit([lines("quiet", [LINE] * 500), ending("quiet"), ending("noisy")])
    with Receiver(root, "--max-size", "8Mi") as receiver:
        for chunk in range(300):
            receiver.deliver(pod_tag("noisy", f"pod-{chunk}"), noise(100))
            assert disk_use(root) <= budget
        assert receiver.drops("max-size")
    assert len(receiver.messages("quiet")) == 500
    assert len(receiver.records(kind="end")) == 2
    kept = {record["pod"] for record in receiver.records("noisy", kind="log")}
    gaps = receiver.records("noisy", kind="gap", reason="max-size", files="logs")
    lost = {pod for gap in gaps for pod in gap["pods"]}
    assert "pod-299" in kept
    assert kept ^ lost == {f"pod-{chunk}" for chunk in range(300)}
    assert all(gap["from"] <= gap["to"] for gap in gaps)


@pytest.mark.parametrize(("endings", "goes"), [(1, "logs"), (4, "events")])
def test_endings_outlive_all_logs_unless_they_flood_the_budget(tmp_path, endings, goes):
    with opened(tmp_path, max_size=4 << 20) as writer:
        for _ in range(endings * 4):
            writer.commit([ending("ml")] * 1500)
        for number in range(2 * (14 - 3 * endings)):
            writer.commit([lines(f"team-{number}", noise(260))])
        assert {gap.files for gap in expire(writer)} == {goes}


def test_a_disk_that_others_filled_stops_the_logs_but_keeps_the_endings(tmp_path):
    with opened(tmp_path / "archive") as writer:
        writer.commit([lines("team", ["bulk"]), ending("team")])
    with Receiver(writer.root, "--min-free", "1000T") as receiver:
        eventually(lambda: receiver.get("/healthz")[0] == 503)
        assert "under --min-free" in receiver.get("/healthz")[1]
    assert [record["kind"] for record in receiver.records("team")] == ["end", "gap"]


def test_an_unreadable_list_of_purges_counts_the_file_as_unsent(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["x"])])
    backdate(tmp_path, days_ago(100))
    (file,) = layout.files(tmp_path)
    with opened(tmp_path) as writer:
        send_one_portion(writer, "out")
        path = file.purged_ranges_paths[0]
        path.parent.mkdir(parents=True)
        path.write_text("[[[0,")
        (gap,) = expire(writer)
    assert gap.reason == "unsent"


def test_what_expires_before_an_output_sent_it_leaves_a_gap(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("a-sent", ["x"]), lines("b-unsent", ["y"]), ending("b-unsent")])
    backdate(tmp_path, days_ago(100))
    with opened(tmp_path) as writer:
        send_one_portion(writer, "out")
        expire(writer)
    (gap,) = records(tmp_path)
    assert (gap["namespace"], gap["reason"], gap["files"]) == ("b-unsent", "unsent", "logs")


def test_lines_that_were_not_relayed_outlast_their_age_until_they_are(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("a", ["first"]), lines("b", ["second"]), ending("b")])
    backdate(tmp_path, days_ago(100))
    with opened(tmp_path) as writer:
        for left in (["second"], []):
            send_one_portion(writer, retention.RELAY)
            assert expire(writer) == []
            assert [record["message"] for record in records(tmp_path)] == left


@pytest.mark.parametrize("modified", [0, 315532800, 4e9], ids=["1970", "1980", "2096"])
def test_a_file_that_lost_its_modification_time_is_dated_by_its_name(tmp_path, modified):
    with opened(tmp_path) as writer:
        writer.commit([lines(name, [name]) for name in ("today", "recent", "old")])
    backdate(tmp_path, days_ago(88), "recent")
    backdate(tmp_path, days_ago(92), "old")
    for path in tmp_path.glob("*/*.jsonl"):
        os.utime(path, (modified, modified))
    with opened(tmp_path) as writer:
        assert expire(writer) == []
    assert {record["message"] for record in records(tmp_path)} == {"today", "recent"}


@pytest.mark.parametrize("flag", ["--max-age", "--failed-max-age"])
def test_an_age_that_could_be_months_is_refused(tmp_path, flag):
    assert (
        "write 180d, or 0h6m" in ask(tmp_path, "run", "--no-cluster", flag, "6m", status=2).stderr
    )


def test_a_start_without_a_limit_keeps_the_last_one_until_another_is_given(tmp_path):
    def left_after(*flags):
        with Receiver(root, *flags) as receiver:
            receiver.deliver(pod_tag(), ["lines are taken only after the first pass"])
        return {name for name in ("200", "400") if receiver.messages(name)}, receiver.log

    root = tmp_path / "archive"
    assert left_after("--max-age", "365d")[0] == set()
    for days in (200, 400):
        with opened(root) as writer:
            writer.commit([lines(str(days), ["old"])])
        backdate(root, days_ago(days), str(days))
    left, log = left_after()
    assert left == {"200"}
    assert "--max-age is not given" in log
    assert left_after("--max-age", "90d")[0] == set()


@pytest.mark.parametrize(
    ("last", "kept"),
    [
        ({"max_age": 0, "max_size": 1 << 40, "min_free": 0}, None),
        ({"failed_max_age": 365 * DAY}, None),
        ({"namespace_limits": (NamespaceRule("ci"), NamespaceRule("*", 365 * DAY))}, None),
        ({"max_age": DAY, "failed_max_age": 9 * DAY, "max_size": 1 << 30, "min_free": 1 << 50}, {}),
        ({"namespace_limits": (NamespaceRule("ci", DAY, 1 << 30),)}, {}),
    ],
)
def test_only_limits_that_keep_more_than_the_defaults_carry_over(tmp_path, last, kept):
    with opened(tmp_path):
        RetentionStatus.for_start(tmp_path, "main", RetentionSettings(**last)).save(
            tmp_path, "main"
        )
    limits = saved_limits.in_force(tmp_path, "main", RetentionSettings())
    assert limits == RetentionSettings(**(last if kept is None else kept))


@pytest.mark.parametrize(("days", "max_age"), [(80, 90 * DAY), (200, 0)])
def test_the_default_age_is_off_for_restored_files_that_are_older(tmp_path, days, max_age):
    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["old"])])
    backdate(tmp_path, days_ago(days))
    assert saved_limits.in_force(tmp_path, "main", RetentionSettings()).max_age == max_age


def test_lines_that_were_not_relayed_outlast_a_start_without_the_relay(tmp_path):
    with Receiver(tmp_path, "--emit-to", f"127.0.0.1:{free_port()}", "--emit-kinds", "all") as node:
        node.deliver(pod_tag("unsent"), ["the only copy"])
    for _ in range(2):
        with Receiver(tmp_path, "--max-age", "1s") as node:
            node.deliver(pod_tag("local"), ["never meant to be sent"])
            eventually(lambda: not list(tmp_path.glob("local/*.logs.*")))
    assert node.messages() == ["the only copy"]
