"""format-1-5beeb01/archive was written by release 5beeb01 and must never change. That release:

1. imported the recording `job-backoff`, and the plain log in `bundle`;
2. ran with a watch and `--emit-to`, where it saw the pod of `live.json` running, took the Forward
   chunks `chunk-0` and `chunk-1`, and sent all;
3. purged the line of `chunk-0`, which lay before the output's cursor;
4. ran again with the receiver down, compressed that file, and was killed just after it had
   acknowledged `chunk-2`. So that chunk's file is open, and has no index.
"""

import json
import shutil

import pytest

from afterpod.runtime import times
from support import REPO
from support.api_server import pod_watch
from support.product import Daemon, afterpod, eventually, free_port, records
from support.receiver import StrictReceiver
from support.replay import SCENARIOS
from support.scenes import ask
from support.sender import Sender, pod_tag

RELEASED = REPO / "tests" / "archive" / "format-1-5beeb01"


@pytest.fixture
def archive(tmp_path):
    return shutil.copytree(RELEASED / "archive", tmp_path / "archive")


def answers(archive, *words):
    return [json.loads(line) for line in ask(archive, *words, "-o", "json").stdout.splitlines()]


def messages(found):
    return sorted(record["message"] for record in found if record["kind"] == "log")


def test_the_commands_read_it_whole(archive):
    stored = records(archive)
    why = json.loads(ask(archive, "why", "job/train", "-o", "json").stdout)
    assert (why["cause"], why["diagnosis"]["line"]) == ("error", "RuntimeError: test")
    assert len(why["pods"]) == 3
    assert len(answers(archive, "ls")) == 5
    events = {record["event_uid"] for record in stored if record["kind"] == "event"}
    assert {event["event_uid"] for event in answers(archive, "events", "job/train")} == events
    printed = answers(archive, "logs", "-n", "job-backoff", "-n", "ml", "-n", "shop")
    assert messages(printed) == messages(stored)
    assert len(printed) == 10
    assert ask(archive, "verify").stdout.startswith(f"ok: {len(stored)} records in 6 files")
    assert records(archive) == stored


def test_its_imports_are_remembered(archive, tmp_path):
    bundle = shutil.copytree(RELEASED / "bundle", tmp_path / "bundle")
    command = "import", "--archive", archive, SCENARIOS / "job-backoff", bundle
    assert afterpod(*command).stdout == "nothing new to add\n"
    next(bundle.rglob("app.log")).write_text("one\ntwo\nthree\n")
    assert afterpod(*command).stdout.endswith(": 1 log\n")
    assert ask(archive, "logs", "till").stdout == "one\ntwo\nthree\n"


def test_writing_goes_on_with_nothing_repeated_or_lost(archive, tmp_path):
    before, port, tag = records(archive), free_port(), pod_tag("ml", "live")
    pod = json.loads((RELEASED / "live.json").read_text())
    failed = {"terminated": {"exitCode": 1, "reason": "Error", "finishedAt": times.now()}}
    status = pod["status"]["containerStatuses"][0] | {"state": failed}
    flags = "--kubeconfig", tmp_path / "config", "--listen", f"127.0.0.1:{port}", "--max-age", 0
    flags += "--emit-kinds", "all", "--late-lines", 0
    with pod_watch(tmp_path / "config") as send, StrictReceiver() as fluent:
        send(pod)  # where the stored position of the watch is
        with Daemon(archive, *flags, "--emit-to", fluent.address), Sender(port) as sender:
            for chunk, line in (("chunk-1", "sent"), ("chunk-2", "unsent"), ("chunk-3", "new")):
                assert sender.deliver(tag, [line], chunk)
            send(pod | {"status": {"phase": "Failed", "containerStatuses": [status]}})
            eventually(lambda: "new" in messages(fluent.records), 60)
            eventually(lambda: records(archive, "ml", kind="outcome"), 120)
    after = records(archive)
    assert [record for record in after if record in before] == before
    added = [record for record in after if record not in before]
    assert (messages(added), messages(fluent.records)) == (["new"], ["new", "unsent"])
    assert {record["namespace"] for record in added} == {"ml"}
    assert [record["phase"] for record in added if record["kind"] == "pod"] == ["Failed"]
    assert not [record for record in added if record["kind"] == "gap"]
