"""format-1/ was written by the first release. It must never change, and must always open."""

import json
import shutil

import pytest

from support import REPO
from support.product import afterpod, records
from support.replay import SCENARIOS
from support.sender import Receiver, pod_tag


@pytest.fixture
def archive(tmp_path):
    return shutil.copytree(REPO / "tests" / "archive" / "format-1", tmp_path / "archive")


def test_it_opens_whole(archive):
    assert (
        afterpod("verify", "--archive", archive).stdout
        == "ok: 71 records in 4 files; rebuilt the index of 4\n"
    )
    answer = json.loads(afterpod("why", "--archive", archive, "pod/train", "-o", "json").stdout)
    assert answer["cause"] == "oom-killed"
    assert afterpod("logs", "--archive", archive, "pod/train").stdout == "loading dataset\n"


def test_its_state_still_knows_what_was_taken(archive):
    again = afterpod("import", "--archive", archive, "--writer", "main", SCENARIOS / "oom-killed")
    assert again.stdout == "nothing new to add\n"
    before = records(archive)
    with Receiver(archive, "--max-age", "0") as receiver:
        receiver.deliver(pod_tag(), ["new"])
    assert [record for record in records(archive) if record["message"] != "new"] == before


@pytest.mark.parametrize(
    "verb", ["run --no-cluster", "import .", "verify", "purge -n x", "ls", "why x"]
)
def test_a_newer_format_is_refused_and_left_alone(archive, verb):
    (archive / ".afterpod" / "format").write_text("2\n")
    before = sorted(archive.rglob("*"))
    done = afterpod(*verb.split(), "--archive", archive, check=False)
    assert done.returncode == 1
    assert "format 2, and this afterpod knows only format 1: upgrade afterpod" in done.stderr
    assert sorted(archive.rglob("*")) == before
