"""Who can read what, and what never reaches the disk."""

import os
import stat

import pytest

from support.product import afterpod, records
from support.replay import SCENARIOS
from support.sender import Receiver, pod_tag

READERS, TEAM = 4101, 4102


def test_nothing_is_readable_by_others_whatever_the_umask(tmp_path):
    afterpod("import", "--archive", tmp_path / "a", SCENARIOS / "oom-killed", umask=0)
    modes = {path: path.stat().st_mode for path in [tmp_path / "a", *(tmp_path / "a").rglob("*")]}
    assert len(modes) > 10
    assert [
        path for path, mode in modes.items() if mode & (stat.S_IROTH | stat.S_IWOTH | stat.S_IWGRP)
    ] == []
    assert [
        path for path, mode in modes.items() if "import" in path.parts and mode & stat.S_IRGRP
    ] == []


@pytest.mark.skipif(os.geteuid() != 0, reason="giving files to other groups needs root")
def test_a_reader_group_is_set_and_a_folders_own_group_is_respected(tmp_path):
    root = tmp_path / "archive"
    with Receiver(root, "--group", READERS) as receiver:
        (root / "team").mkdir()
        os.chown(root / "team", -1, TEAM)
        for namespace in ("team", "other"):
            receiver.deliver(pod_tag(namespace), ["line"])
    for namespace, group in (("team", TEAM), ("other", READERS)):
        paths = [
            root / namespace,
            *root.glob(f"{namespace}/*"),
            *root.glob(f".afterpod/index/{namespace}/*"),
        ]
        assert [path.stat().st_gid for path in paths] == [group] * 3
        assert stat.S_IMODE(paths[1].stat().st_mode) == 0o640


def test_no_tag_reaches_outside_the_root(tmp_path):
    tags = ["../../escape", "/etc/escape", "a\0b", "kube.var.log.pods..._p_u.c.0.log", ".afterpod"]
    with Receiver(tmp_path / "archive") as receiver:
        for tag in tags:
            receiver.deliver(tag, ["line"])
    assert [record["tag"] for record in receiver.records("_other")] == tags
    assert sorted(path.name for path in receiver.archive.iterdir()) == [".afterpod", "_other"]
    assert set(tmp_path.iterdir()) == {receiver.archive, receiver.log_path}


def test_patterns_redact_lines_and_added_keys_and_annotations_are_dropped(tmp_path):
    kubernetes = {"annotations": {"last-applied": "hunter2"}}
    with Receiver(
        tmp_path / "archive", "--redact", r"token=\w+", "--redact", "hunter[0-9]"
    ) as receiver:
        receiver.deliver(pod_tag(), ["a token=hunter2 b"])
        receiver.deliver(
            pod_tag(),
            [{"log": "x", "auth": ["hunter2"], "kubernetes": kubernetes}, {"key": "hunter2"}],
        )
    assert receiver.messages() == ["a [redacted] b", "x", '{"key":"[redacted]"}']
    assert not any(
        b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_patterns_redact_termination_messages_which_quote_the_log(tmp_path):
    afterpod(
        "import", "--archive", tmp_path, "--redact", "KeyError", SCENARIOS / "termination-message"
    )
    assert "[redacted]: lr" in records(tmp_path, kind="end")[0]["message"]
    assert not any(
        b"KeyError" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
