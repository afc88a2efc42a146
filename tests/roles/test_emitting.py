"""The input role, against a receiver that shares no code with afterpod."""

import json
import subprocess
import time
from datetime import datetime

import pytest

from afterpod.archive.write.batch import Batch
from afterpod.loglines import MAX_LINE_CHARACTERS
from afterpod.records import Seal
from afterpod.runtime.health import fetch_problems
from afterpod.runtime.settings import Address
from support import writing
from support.fluent import Fluent, needs, shipped
from support.product import AFTERPOD, afterpod, environment, eventually, free_port
from support.receiver import StrictReceiver
from support.roles import emitter, import_scenarios, printed_by, unordered, without
from support.sender import IS_LONG, Receiver, pod_tag

INPUTS = {name: f"{name}/input.conf" for name in ("fluent-bit", "fluentd")}
OUTAGE_SECONDS = 60 if IS_LONG else 1


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def kept(archive):
    return import_scenarios(archive, "oom-killed", "job-backoff")


def except_logs(found):
    return [record for record in found if record["kind"] != "log"]


def test_every_kind_but_log_goes_out_in_order_as_the_protocol_says(archive, kept):
    with (
        StrictReceiver(key="sesame") as fluent,
        emitter(archive, fluent.address, env={"AFTERPOD_SHARED_KEY": "sesame"}),
    ):
        eventually(lambda: len(fluent.entries) >= len(except_logs(kept)))
    sent = sorted(without("origin", fluent.records), key=lambda record: record["namespace"])
    assert sent == except_logs(kept)
    assert len({record["origin"] for record in fluent.records}) == len(sent)
    for tag, stamp, record in fluent.entries:
        assert tag == f"afterpod.{record['kind']}.{record['namespace']}"
        second, fraction = record["time"].removesuffix("Z").split(".")
        assert stamp == (datetime.fromisoformat(second + "Z").timestamp(), int(fraction))


def test_an_outage_with_a_kill_in_it_loses_nothing_and_stalls_nothing(archive, kept):
    port = free_port()
    daemon = Receiver(archive, "--emit-to", f"127.0.0.1:{port}", "--emit-kinds", "all")
    with daemon:
        with StrictReceiver(port) as before:
            eventually(lambda: len(before.entries) >= len(kept))
        daemon.deliver(pod_tag(), ["while it was away"])
        eventually(lambda: "records wait in the archive" in daemon.log)
        time.sleep(OUTAGE_SECONDS / 2)
        daemon.kill()
        daemon.start()
        daemon.deliver(pod_tag(), ["after the kill"])
        time.sleep(OUTAGE_SECONDS / 2)
        with StrictReceiver(port) as after:
            eventually(lambda: "after the kill" in [r["message"] for r in after.records])
    arrived = {record["origin"]: record for record in before.records + after.records}
    assert unordered(without("origin", arrived.values())) == unordered(daemon.records())
    assert len(after.entries) < len(kept), "it started over"


def test_unacknowledged_records_are_resent_with_the_same_origin(archive, kept):
    with (
        StrictReceiver(acks=False) as fluent,
        emitter(archive, fluent.address, "--emit-kinds", "end") as daemon,
    ):
        eventually(lambda: fluent.entries)
        daemon.kill()
        first = fluent.entries.pop()
        daemon.start()
        eventually(lambda: first in fluent.entries)
        fluent.hang_up()
        eventually(lambda: fluent.entries.count(first) == 2)
    assert {record["kind"] for record in fluent.records} == {"end"}


class HangsUpOnce(StrictReceiver):
    """At the first `end`, without taking it."""

    has_hung_up = False

    def _take(self, tag, *rest):
        if ".end." in tag and not self.has_hung_up:
            self.has_hung_up = True
            self.hang_up()
            raise EOFError
        return super()._take(tag, *rest)


def test_acknowledged_records_are_not_resent(archive):
    wanted = except_logs(import_scenarios(archive, "oom-killed"))
    with HangsUpOnce() as fluent, emitter(archive, fluent.address):
        eventually(lambda: len({record["origin"] for record in fluent.records}) == len(wanted))
    assert fluent.has_hung_up
    assert without("origin", fluent.records) == wanted


def test_no_ack_sends_to_a_receiver_that_never_replies(archive, kept):
    port = free_port()
    with emitter(archive, f"127.0.0.1:{port}", "--no-ack") as daemon:
        eventually(lambda: "Connection refused" in daemon.log)
        with StrictReceiver(port, acks=False) as fluent:
            eventually(lambda: len(fluent.entries) >= len(except_logs(kept)))
    assert unordered(without("origin", fluent.records)) == unordered(except_logs(kept))
    assert all(e.record["time"].endswith(f".{e.time.nanoseconds:09}Z") for e in fluent.entries)


def test_health_names_the_failing_output_and_keeps_its_text_form(archive, kept):
    with Receiver(archive, "--emit-to", f"unix:{archive}.absent") as daemon:
        address = Address("127.0.0.1", daemon.metrics_port)
        [(part, message)] = eventually(lambda: fetch_problems(address, 30)).items()
        assert part == "emit"
        assert message.startswith("cannot send to")
        assert daemon.get("/healthz") == (200, f"{message}\n")


def test_a_dash_prints_records_and_nothing_else(archive, kept):
    command = [*AFTERPOD, "run", "--no-cluster", "--archive", archive, "--emit-to", "-"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        printed = [json.loads(process.stdout.readline()) for _ in except_logs(kept)]
        assert b"ready" in process.stderr.readline()
        process.terminate()
        assert process.stdout.read() == b""
    assert unordered(without("origin fluent_tag", printed)) == unordered(except_logs(kept))
    assert all(r["fluent_tag"] == f"afterpod.{r['kind']}.{r['namespace']}" for r in printed)


def test_a_seal_follows_its_lines(archive):
    lines = [f"{number:0200}" for number in range(10_000)]  # several portions
    seal = Batch()
    fields = {"container": "main", "restart": 0, "lines": len(lines), "message": "whole"}
    seal.add_records([Seal(time=writing.TIME, namespace="team", **fields)])
    with writing.opened(archive) as writer:
        writer.commit([writing.lines("team", lines), seal])
    with StrictReceiver() as central, emitter(archive, central.address, "--emit-kinds", "all"):
        eventually(lambda: len(central.entries) > len(lines))
    assert [record["message"] for record in central.records] == [*lines, "whole"]


def test_a_damaged_line_is_counted_and_the_others_are_sent(archive):
    with writing.opened(archive) as writer:
        writer.commit([writing.lines("team", ["one", "two", "three"])])
    [file] = archive.glob("team/*.jsonl")
    file.write_bytes(file.read_bytes().replace(b'"two"}', b"\0" * 6))
    with (
        StrictReceiver() as fluent,
        Receiver(archive, "--emit-to", fluent.address, "--emit-kinds", "log") as daemon,
    ):
        eventually(lambda: fluent.entries)
        assert daemon.drops("unreadable-record") == 1
    assert [record["message"] for record in fluent.records] == ["one", "three"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--emit-to nowhere", "neither HOST:PORT nor unix:PATH"),
        ("--emit-to - --emit-kinds end,ends", "'ends' is not a kind"),
        ("--emit-to - --no-ack", "--no-ack needs --emit-to with an address"),
        ("--emit-to unix:absent --no-ack --emit-tls", "neither a shared key nor TLS"),
        ("--emit-to 127.0.0.1:1 --emit-tls --emit-tls-name=", "--emit-tls-name is empty"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, said, tmp_path):
    done = afterpod("run", "--no-cluster", *flags.split(), check=False, cwd=tmp_path)
    assert done.returncode == 2
    assert said in done.stderr


@pytest.mark.parametrize("program", [pytest.param(name, marks=needs(name)) for name in INPUTS])
def test_fluent_takes_the_longest_line_and_the_deepest_fields(program, archive, tmp_path):
    deep = "bottom"
    for _ in range(90):
        deep = {"in": deep}
    lines = ["😀" * MAX_LINE_CHARACTERS, {"log": "deep", "extra": deep}, "last"]
    port = free_port()
    config = shipped(INPUTS[program], {"24224": port}).replace("/var/log/", f"{tmp_path}/")
    with (
        Fluent(program, config, tmp_path) as fluent,
        Receiver(archive, "--emit-to", f"127.0.0.1:{port}", "--emit-kinds", "log") as daemon,
    ):
        daemon.deliver(pod_tag(), lines)
        eventually(lambda: '"last"' in fluent.log, 60)
        printed = eventually(lambda: printed_by(fluent))
    assert [record["message"] for record in printed] == [lines[0], "deep", "last"]
    assert "bottom" in json.dumps(printed[1]["fields"])
