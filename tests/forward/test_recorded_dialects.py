"""The bytes that real Fluent Bit, fluentd and fluent-logger sent give the records they hold."""

import json
import socket
from datetime import UTC, datetime

import msgpack
import pytest

from afterpod.forward.framing import Framer
from support import RECORDINGS
from support.product import eventually
from support.sender import Receiver, Sender, pod_tag

FOLDER = RECORDINGS / "forward"
NAMES = [
    path.stem
    for path in sorted(FOLDER.glob("*.bin"))
    if "shared-key" not in path.name and "udp" not in path.name
]
TRANSPORT_KEYS = ("time", "stream", "_p", "log", "kubernetes")


def expected_records(name):
    lines = (FOLDER / f"{name}.expected.jsonl").read_bytes().split(b"\n")[:-1]
    if name == "fluentbit-ack-retried":  # the same chunk twice is archived once
        lines = lines[: len(lines) // 2]
    return [as_record(**json.loads(line)) for line in lines]


def as_record(tag, time, record, metadata=None):
    text = record.get("log")
    if isinstance(text, dict):
        text = bytes.fromhex(text["$hex"]).decode(errors="backslashreplace")
    added = {key: value for key, value in record.items() if key not in TRANSPORT_KEYS}
    if text is None:
        text, added = json.dumps(added, separators=(",", ":")), None
    wanted = {
        "time": datetime.fromtimestamp(time[0], UTC).strftime(f"%Y-%m-%dT%H:%M:%S.{time[1]:09d}Z"),
        "kind": "log",
        "namespace": "_other",
        "tag": tag,
        "stream": record.get("stream"),
        "fields": added,
        "metadata": metadata,
    }
    if tag.startswith("kube.var.log.containers."):
        pod, namespace, rest = tag.removeprefix("kube.var.log.containers.").split("_")
        container, _, container_id = rest.removesuffix(".log").rpartition("-")
        wanted |= {"tag": None, "namespace": namespace, "pod": pod, "container": container}
        wanted |= {"container_id": container_id}
    return {key: value for key, value in wanted.items() if value} | {
        "message": text.removesuffix("\n")
    }


def expected_acks(data):
    messages = msgpack.Unpacker(raw=True, strict_map_key=False)
    messages.feed(data)
    options = [message[-1] for message in messages if isinstance(message[-1], dict)]
    return [{"ack": each[b"chunk"].decode()} for each in options if b"chunk" in each]


@pytest.fixture(scope="module")
def receiver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forward")
    with Receiver(folder / "archive", "--listen", f"unix:{folder}/socket") as running:
        running.socket_path = str(folder / "socket")
        yield running


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("step", [1, 1 << 20], ids=["bytewise-unix", "whole-tcp"])
def test_a_recording_gives_its_records_and_acks(receiver, name, step):
    data = (FOLDER / f"{name}.bin").read_bytes()
    acks = expected_acks(data)
    # Several recordings share one chunk id, so each gets ids of its own, of the same length.
    for number, ack in enumerate(acks):
        if ack["ack"].encode() in data:
            own = f"{NAMES.index(name)}-{step}-{number}-".ljust(len(ack["ack"]), "=")
            data = data.replace(ack["ack"].encode(), own.encode())
    before = receiver.records(kind="log")
    with Sender(receiver.socket_path if step == 1 else receiver.port) as sender:
        for at in range(0, len(data), step):
            sender.socket.sendall(data[at : at + step])
        assert [sender.reply() for _ in acks] == expected_acks(data)
        assert sender.deliver(pod_tag("zz-marker"), ["all before this is committed"])
    added = receiver.records(kind="log")
    for record in before:
        added.remove(record)
    assert [r for r in added if r["namespace"] != "zz-marker"] == expected_records(name)
    assert all(list(record)[:3] == ["time", "kind", "namespace"] for record in added)


@pytest.mark.parametrize("name", NAMES)
def test_framing_does_not_depend_on_how_the_bytes_arrive(name):
    data = (FOLDER / f"{name}.bin").read_bytes()
    whole = list(Framer().feed(data + b"\x93\xa3tag"))
    framer = Framer()
    assert [m for at in range(len(data)) for m in framer.feed(data[at : at + 1])] == whole
    encoded = [bytes([0x90 + len(frame)]) + b"".join(frame) for frame in whole]
    assert b"".join(encoded) == data
    assert [frame for each in encoded for frame in Framer().feed(each)] == whole
    assert framer.buffered == 0


def test_heartbeats_are_answered_and_are_no_error(receiver):
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.settimeout(30)
        udp.sendto(
            (FOLDER / "fluentd-heartbeat-udp.bin").read_bytes(), ("127.0.0.1", receiver.port)
        )
        assert udp.recv(8) == b"\0"
    Sender(receiver.port).socket.close()
    with Sender(receiver.port) as sender:
        sender.socket.sendall(msgpack.packb(None))
        assert sender.deliver(pod_tag("beats"), ["after a nil"])
    assert "closed the connection" not in receiver.log


def test_two_pods_can_share_a_chunk_id(receiver):
    for pod in ("a", "b", "a"):
        receiver.deliver(pod_tag("shared", pod), ["same text"], chunk="same-id")
    assert [record["pod"] for record in receiver.records("shared")] == ["a", "b"]


def test_metrics_are_acknowledged_and_counted_but_not_archived(receiver):
    before = receiver.drops("not-logs")
    with Sender(receiver.port) as sender:
        sender.socket.sendall((FOLDER / "fluentbit-metrics.bin").read_bytes())
        assert sender.reply()
    eventually(lambda: receiver.drops("not-logs") == before + 1)
