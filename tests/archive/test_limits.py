"""What goes first when room is short, limits for each namespace, and failed pods' logs."""

import errno
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from afterpod.archive import layout
from afterpod.archive.maintain import failed_logs, retention, rewriter
from afterpod.archive.write.writer_settings import NamespaceRule, RetentionSettings
from afterpod.runtime import times
from afterpod.sources.table_upkeep import failed_among
from support.product import eventually, records
from support.scenes import Scene, ask
from support.sender import Receiver, pod_tag
from support.writing import backdate, disk_use, ending, expire, lines, opened

DAY = 86400


def noise(count):
    return [os.urandom(500).hex() for _ in range(count)]


def age(root, days, namespace="*"):
    backdate(root, times.shifted(times.now(), -DAY * days)[:10], namespace)


def printed(root, *args):
    return ask(root, "logs", *args, "-o", "json").stdout.count("\n")


def test_lines_that_fit_compressed_are_not_deleted(tmp_path):
    root = tmp_path / "archive"
    texts = [f"{number} {'x' * 200}" for number in range(40_000)]
    with Receiver(root, "--max-size", "8Mi") as receiver:
        for start in range(0, len(texts), 500):
            receiver.deliver(pod_tag(), texts[start : start + 500])
            assert disk_use(root) <= 8 << 20
    # Unlike a shell's, this `*` would match the hidden file of a compression that the stop cut off.
    files = sorted(root.glob("team/[!.]*.logs.*"))
    found = subprocess.check_output(["zgrep", "-h", "xxx", *files]).splitlines()
    assert [json.loads(line)["message"] for line in found] == texts
    assert not list(root.glob("team/*.events.*"))


def test_a_compression_that_a_stop_overtakes_swaps_nothing_in(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["a"])])
    [file] = [file for file in layout.files(tmp_path) if file.family == "logs"]
    rewriter.compress(writer, file)
    assert [path.name for path in file.path.parent.iterdir()] == [file.path.name]
    assert not file.compressed


def test_many_open_files_are_compressed_before_any_is_deleted(tmp_path):
    with opened(tmp_path, max_size=4 << 20) as writer:
        for number in range(30):
            writer.commit([lines(f"team-{number}", ["x" * 1000] * 130)])
        assert expire(writer) == []
    assert len(list(tmp_path.glob("*/*.logs.*"))) == 30
    assert disk_use(tmp_path) < 0.85 * (4 << 20)


def test_a_disk_that_is_short_of_space_compresses_first_too(tmp_path, monkeypatch):
    def small_disk(_):
        return SimpleNamespace(total=3 << 20, free=(3 << 20) - disk_use(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    with opened(tmp_path, min_free=1 << 20) as writer:
        writer.commit([lines("team", ["x" * 1000] * 2000)])
        assert expire(writer) == []
    assert [file.compressed for file in layout.files(tmp_path)] == [True]


def test_a_flood_of_logs_deletes_no_endings_however_old(tmp_path):
    with opened(tmp_path, max_size=4 << 20) as writer:
        writer.commit([ending("quiet"), ending("team")])
    age(tmp_path, 80)
    with opened(tmp_path, max_size=4 << 20) as writer:
        for _ in range(40):
            writer.commit([lines("team", noise(200))])
        gaps = expire(writer)
    assert {(gap.namespace, gap.files, gap.reason) for gap in gaps} == {
        ("team", "logs", "max-size")
    }
    assert len(records(tmp_path, kind="end")) == 2


def test_the_config_file_gives_namespaces_their_own_age_and_size(tmp_path):
    root, config = tmp_path / "archive", tmp_path / "run.yaml"
    config.write_text(
        "max-age: 30d\n"
        "namespace-limits:\n"
        "  - {namespace: ci-release, max-age: 0}\n"
        "  - namespace: ci-*\n"
        "    max-age: 7d\n"
        "    max-size: 4Mi\n"
    )
    ages = {"ci-a": 9, "ci-b": 5, "ci-release": 200, "ml": 9, "web": 40}
    for namespace, days in ages.items():
        with opened(root) as writer:
            writer.commit([lines(namespace, ["old"])])
        age(root, days, namespace)
    with Receiver(root, "--config", config) as receiver:
        for namespace in ["ci-noisy", "ml"] * 16:
            receiver.deliver(pod_tag(namespace), noise(500))
        eventually(lambda: disk_use(root / "ci-noisy") < 4 << 20)
        assert "afterpod_retention_ratio 1.0" in receiver.get("/metrics")[1]
    assert {n for n in ages if list(root.glob(f"{n}/*"))} == {"ci-b", "ci-release", "ml"}
    assert not list(root.glob("ml/*.events.*"))
    assert '"max-size"' in next(root.glob("ci-noisy/*.events.*")).read_text()


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ("ci-*=7d", "is not a rule such as"),
        ("{namespace: ci}", "is not a rule such as"),
        ("{namespace: [a, b], max-age: 1d}", "is not a rule such as"),
        ("{namespace: CI/x, max-age: 1d}", "is not a namespace"),
        ("{namespace: ci, age: 1d}", "no key 'age'"),
        ("{namespace: ci, max-age: 6m}", "months or minutes"),
        ("{namespace: ci, failed-max-age: 12m}", "months or minutes"),
        ("{namespace: ci, max-age: 1d, max_age: 9d}", "gives a key twice"),
        ("{namespace: ci, max-age: 7}", "is not a duration"),
        ("{namespace: ci, max-size: 1K}", "too small"),
        ("{namespace: ci, failed-max-age: 0}", "give an age"),
    ],
)
def test_a_bad_rule_is_refused(rule, problem):
    with pytest.raises(ValueError, match=problem):
        NamespaceRule.parse(rule)


def test_no_rule_applies_to_the_records_of_the_cluster():
    limits = RetentionSettings(namespace_limits=(NamespaceRule("*", max_age=DAY),))
    assert (limits.of("ml").max_age, limits.of("_cluster").max_age) == (DAY, 90 * DAY)


FAILED_LONGER = {"max_age": 7 * DAY, "failed_max_age": 30 * DAY}


@pytest.fixture
def ten_days_old(tmp_path):
    with Scene(tmp_path) as scene:
        for name, code in (("bad", 1), ("good", 0)):
            pod = scene.pod(name)
            pod.start()
            pod.prints(*(f"{name} {number}" for number in range(50)))
            pod.exit(code)
            pod.seal(50)
            pod.delete(20)
    age(tmp_path, 10)
    return tmp_path


def test_failed_pods_keep_their_whole_log_until_their_own_age(ten_days_old):
    root = ten_days_old
    with opened(root, **FAILED_LONGER) as writer:
        assert expire(writer) == expire(writer) == []
    assert (printed(root, "bad"), printed(root, "good")) == (50, 0)
    assert "complete: every container" in ask(root, "why", "bad").stdout
    ask(root, "verify")
    with opened(root, max_age=7 * DAY, failed_max_age=8 * DAY) as writer:
        assert expire(writer) == []
    assert list(layout.files(root)) == []


@pytest.mark.parametrize(
    "name", ["node", "n" * 100, "node--failed"], ids=["plain", "long", "suffix"]
)
def test_a_running_writer_and_its_copies_are_not_taken_for_absent(tmp_path, name):
    with opened(tmp_path, name) as running:
        running.commit([lines("team", ["kept"])])
    age(tmp_path, 100)
    (file,) = layout.files(tmp_path)
    os.link(file.path, file._replace(writer=failed_logs.writer_name(name)).path)
    with opened(tmp_path, expire_absent_writers=True) as writer:
        with opened(tmp_path, name):
            expire(writer)
        assert len(list(layout.files(tmp_path))) == 2
        expire(writer)
    assert list(layout.files(tmp_path)) == []


def test_copies_that_were_restored_without_their_index_get_a_new_one(ten_days_old):
    with opened(ten_days_old, **FAILED_LONGER) as writer:
        expire(writer)
    (copy,) = filter(failed_logs.is_copy, layout.files(ten_days_old))
    copy.index_path.unlink()
    with Receiver(ten_days_old, "--max-age", "7d", "--failed-max-age", "30d"):
        eventually(copy.index_path.exists)
    assert printed(ten_days_old, "bad") == 50


def test_lines_show_once_and_are_purged_after_a_crash_between_copy_and_deletion(ten_days_old):
    with opened(ten_days_old, **FAILED_LONGER) as writer:
        retention.prepare(writer, find_failed=failed_among)
    assert len(list(ten_days_old.glob("ml/*.logs.*"))) == 2
    assert printed(ten_days_old, "bad") == 50
    ask(ten_days_old, "purge", "bad")
    assert not list(ten_days_old.glob("ml/*--failed*"))


def test_a_file_stays_while_its_failed_pods_cannot_be_copied(ten_days_old, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with opened(ten_days_old, **FAILED_LONGER) as writer, monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail)
        expire(writer)
    assert printed(ten_days_old, "bad") == 50


@pytest.mark.parametrize(
    ("args", "left"),
    [
        ([], {"a late", "b late"}),
        (["a"], {"a late", "b early", "b late"}),
        (["-n", "other"], {"a early", "a late", "b early", "b late"}),
        (["--dry-run"], {"a early", "a late", "b early", "b late"}),
    ],
)
def test_purge_until_removes_only_records_up_to_that_time(tmp_path, args, left):
    with Scene(tmp_path) as scene:
        for name in "ab":
            pod = scene.pod(name)
            pod.prints(f"{name} early", at=2)
            pod.prints(f"{name} late", at=200)
        until = scene.time(100)
    ask(tmp_path, "purge", "--until", until, *args)
    assert {record["message"] for record in records(tmp_path, kind="log")} == left
    ask(tmp_path, "verify")


def test_purge_needs_a_typed_subject_and_a_valid_until(tmp_path):
    with opened(tmp_path) as writer:
        writer.commit([lines("team", ["kept"])])
    (config := tmp_path / "config.yaml").write_text("until: 1s\n")
    assert "say what to purge" in ask(tmp_path, "purge", "--config", config, status=2).stderr
    for bad in ("", "30", "yesterday"):
        assert "neither an age" in ask(tmp_path, "purge", "--until", bad, status=2).stderr
    assert "months or minutes" in ask(tmp_path, "purge", "--until", "6m", status=2).stderr
    assert len(records(tmp_path)) == 1


@pytest.mark.parametrize("moment", ["after the listing", "before the closing"])
def test_a_line_that_arrives_while_its_idle_file_expires_is_kept(tmp_path, monkeypatch, moment):
    def write_before(owner, name):
        def hook(argument):
            monkeypatch.undo()
            writer.commit([lines("team", ["new"])])
            return getattr(owner, name)(argument)

        monkeypatch.setattr(owner, name, hook)

    with opened(tmp_path, max_age=1e-9) as writer:
        writer.commit([lines("team", ["old"]), lines("idle", ["old"])])
        for file in layout.files(tmp_path):  # before the new line, even within a tick of the clock
            os.utime(file.path, (times.from_text(f"{file.day}T00:00:00Z") / times.SECOND,) * 2)
        if moment == "after the listing":
            write_before(shutil, "disk_usage")
        else:
            write_before(writer, "close_files")
        assert expire(writer) == []
    [kept] = layout.files(tmp_path)
    messages = [json.loads(line)["message"] for line in kept.path.read_text().splitlines()]
    assert messages == ["old", "new"]


@pytest.mark.parametrize("refused", [["unlink"], ["unlink", "stat"]], ids=["read-only", "closed"])
def test_an_index_folder_that_cannot_be_changed_does_not_stop_expiry(
    tmp_path, monkeypatch, refused
):
    def refusing(method):
        def call(path, **options):
            if path.parent == layout.index_folder(tmp_path, "bad"):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return method(path, **options)

        return call

    with opened(tmp_path) as writer:
        writer.commit([lines("bad", ["old"]), lines("good", ["old"])])
    age(tmp_path, 100)
    with opened(tmp_path) as writer, monkeypatch.context() as patch:
        for name in refused:  # modes do not bind root
            patch.setattr(Path, name, refusing(getattr(Path, name)))
        expire(writer)
    assert list(layout.files(tmp_path)) == []
