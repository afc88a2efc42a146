"""The commands of docs/backup.md, with real rsync beside a running writer."""

import os
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import REPO
from support.product import eventually, records
from support.scenes import ask
from support.sender import Receiver, pod_tag
from support.writing import lines, opened

BACK_UP, RESTORE = re.findall(r"(?s)```sh\n(.*?)```", (REPO / "docs/backup.md").read_text())


def run(script, folder, check=True):
    variables = os.environ | {"ARCHIVE": str(folder / "archive"), "BACKUP": str(folder / "backup")}
    return subprocess.run(["sh", "-c", script], env=variables, check=check).returncode


def numbers(archive):
    return sorted(
        int(line.split()[0]) for line in ask(archive, "logs", "train").stdout.splitlines()
    )


def test_a_backup_beside_a_writer_restores_each_acknowledged_line_once(tmp_path):
    root, backup = tmp_path / "archive", tmp_path / "backup"
    acknowledged, is_over = [], threading.Event()

    def flood(receiver):
        while not is_over.wait(0.005):
            chunk = range(len(acknowledged), len(acknowledged) + 50)
            receiver.deliver(pod_tag(), [f"{number} {'x' * 1000}" for number in chunk])
            acknowledged.extend(chunk)

    with Receiver(root, "--max-size", "4Mi") as receiver, ThreadPoolExecutor() as pool:
        flooding = pool.submit(flood, receiver)
        try:
            for wanted in range(1000, 7000, 1000):
                eventually(lambda: len(acknowledged) >= wanted)  # noqa: B023
                before = len(acknowledged)
                run(BACK_UP, tmp_path)
        finally:
            is_over.set()
        flooding.result()
    saved = numbers(backup)
    assert saved == list(range(len(saved)))
    assert len(saved) >= before
    assert list(backup.glob("team/*.gz"))

    shutil.rmtree(root)
    run(RESTORE, tmp_path)
    with Receiver(root) as receiver:
        receiver.deliver(pod_tag(), [f"{len(saved)} after the restore"])
    assert numbers(root) == [*saved, len(saved)]
    assert [gap["reason"] for gap in records(root, kind="gap")] == ["state-lost"]
    ask(root, "verify")
    run(BACK_UP, tmp_path)
    assert numbers(backup) == numbers(root)


@pytest.mark.parametrize("volume", ["not mounted", "replaced"])
def test_a_backup_is_never_made_from_another_archive(tmp_path, volume):
    root = tmp_path / "archive"
    with opened(root) as writer:
        writer.commit([lines("team", ["1"])])
    run(BACK_UP, tmp_path)
    shutil.rmtree(root)
    root.mkdir()
    if volume == "replaced":
        with opened(root) as writer:
            writer.commit([lines("other", ["2"])])
    assert run(BACK_UP, tmp_path, check=False) == 1
    assert numbers(tmp_path / "backup") == [1]
