"""Past a limit comes a refusal that names it, and other senders go on."""

import asyncio
import contextlib
import gzip
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from afterpod.runtime.settings import Address
from afterpod.transport import forward_server
from afterpod.transport.forward_server import ListenSettings
from afterpod.transport.security import SecuritySettings
from support.product import afterpod, eventually, free_port
from support.sender import Receiver, Sender, message, pod_tag


@pytest.fixture(scope="module")
def receiver(tmp_path_factory):
    with Receiver(tmp_path_factory.mktemp("limits") / "archive") as running:
        yield running


def bomb():
    return msgpack.packb(["t", gzip.compress(bytes(1 << 20)) * 301, {"compressed": "gzip"}])


@pytest.mark.parametrize(
    ("data", "reason", "said"),
    [
        (lambda: b"\x93\xa1t\xc6\xff\xff\xff\xff", "message-too-large", "300 MiB"),
        (lambda: b"\x93\xa1t\xdd\xff\xff\xff\xff", "message-too-large", "300 MiB"),
        (lambda: b"\x93\xdb\xff\xff\xff\xff", "message-too-large", "300 MiB"),
        (bomb, "message-too-large", "300 MiB"),
        (lambda: b"\x92\xa1t" + b"\x91" * 2000, "nested-too-deeply", "limit of 1024"),
        (lambda: message("t" * 5000, ["x"]), "tag-too-long", "4096 bytes"),
        (lambda: b"GET / HTTP/1.1\r\n\r\n", "not-forward", "not the Forward protocol"),
        (
            lambda: msgpack.packb(["t", b"junk", {"compressed": "gzip"}]),
            "bad-compression",
            "decompress",
        ),
    ],
    ids=[
        "declared",
        "declared-array",
        "declared-tag",
        "decompressed",
        "nesting",
        "tag",
        "http",
        "gzip",
    ],
)
def test_a_refusal_names_its_limit_and_disturbs_nobody(receiver, data, reason, said):
    before = receiver.drops(reason)
    with Sender(receiver.port) as good, Sender(receiver.port) as bad:
        half = message(pod_tag(), [reason], "id" + str(before) + reason)
        good.socket.sendall(half[:20])
        bad.socket.sendall(data())
        assert bad.reply() is None
        good.socket.sendall(half[20:])
        assert good.reply() == {"ack": "id" + str(before) + reason}
    assert receiver.drops(reason) == before + 1
    assert said in receiver.log


def test_what_came_before_garbage_is_kept_and_acknowledged(receiver):
    with Sender(receiver.port) as sender:
        sender.socket.sendall(message(pod_tag("before"), ["kept"], "one") + b"\xc1")
        assert (sender.reply(), sender.reply()) == ({"ack": "one"}, None)
    assert receiver.messages("before") == ["kept"]


def test_connections_and_idle_time_are_limited(tmp_path):
    with Receiver(tmp_path / "a", "--max-connections", 2, "--idle-timeout", "3s") as receiver:
        with Sender(receiver.port) as idle, Sender(receiver.port) as stalled:
            assert idle.deliver(pod_tag(), ["one"])
            assert stalled.deliver(pod_tag(), ["two"])
            stalled.socket.sendall(b"\x93\xa1t")
            with Sender(receiver.port) as third:
                assert third.reply() is None
            assert (idle.reply(), stalled.reply()) == (None, None)
        assert "limit of 2 connections" in receiver.log
        assert receiver.drops("stalled") == 1
        receiver.deliver(pod_tag(), ["there is room again"])


def test_the_rest_of_a_refused_message_is_never_read_as_a_new_one(monkeypatch):
    monkeypatch.setattr(forward_server, "ACK_SECONDS", 0.5)
    monkeypatch.setattr(forward_server, "SWEEP_SECONDS", 0.05)
    printed = message("forged", ["by a container"])
    cut = message("cut", [printed])
    tags = []

    async def stall_and_recover():
        is_stalled, has_room = asyncio.Event(), asyncio.Event()

        async def handle(received):
            tags.append(received.tag)
            if received.tag == "waits":
                is_stalled.set()
                await has_room.wait()
            return asyncio.get_running_loop().create_future()

        address = Address("127.0.0.1", free_port())
        listener = forward_server.ForwardServer(
            ListenSettings((address,)), SecuritySettings(), handle
        )
        await listener.listen()
        serving = asyncio.create_task(listener.run())
        reader, writer = await asyncio.open_connection(address.host, address.port)
        at = cut.index(printed)
        writer.write(message("unacknowledged", ["a"], "id") + message("waits", ["b"]) + cut[:at])
        await is_stalled.wait()
        writer.write(cut[at:])
        with contextlib.suppress(ConnectionResetError):
            await reader.read()
        has_room.set()
        serving.cancel()
        await asyncio.wait([serving])
        writer.close()

    asyncio.run(stall_and_recover())
    assert tags == ["unacknowledged", "waits"]


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_many_large_chunks_at_once_fit_in_bounded_memory(tmp_path):
    def deliver(number):
        with Sender(receiver.port, 300) as sender:
            start.wait()
            return sender.deliver(pod_tag(pod=f"p{number}"), ["x" * 5000] * 150)

    start = threading.Barrier(300)
    with Receiver(tmp_path / "a") as receiver, ThreadPoolExecutor(300) as senders:
        assert all(senders.map(deliver, range(300)))
        assert receiver.peak_memory() < 150 << 20
        print(receiver.peak_memory() >> 20, "MiB")


def test_2000_namespaces_need_no_more_than_1024_open_files(tmp_path):
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", sys.executable, "-m", "afterpod"]
    with (
        Receiver(tmp_path / "a", command=limited) as receiver,
        Sender(receiver.port, 300) as sender,
    ):
        for line in ("first", "second"):
            sender.socket.sendall(
                b"".join(message(pod_tag(f"ns-{n}"), [line]) for n in range(2000))
            )
            assert sender.deliver(pod_tag("ns-0"), ["marker"])
        assert receiver.get("/healthz") == (200, "ok\n")
    assert len({record["namespace"] for record in receiver.records(message="second")}) == 2000
    assert len(receiver.records(message="first")) == 2000


def test_a_port_in_use_is_named(receiver, tmp_path):
    done = afterpod(
        "run",
        "--no-cluster",
        "--archive",
        tmp_path,
        "--listen",
        f"127.0.0.1:{receiver.port}",
        check=False,
    )
    assert done.returncode == 1
    assert f"cannot listen on 127.0.0.1:{receiver.port}: Address already in use" in done.stderr


def test_sigterm_drains_what_was_sent_without_acks(tmp_path):
    with Receiver(tmp_path / "a") as receiver, Sender(receiver.port) as sender:
        assert sender.deliver(pod_tag(), ["hello"])
        for number in range(3000):
            sender.socket.sendall(message(pod_tag(), [f"{number} {'x' * 500}"]))
        receiver.stop()
    assert len(receiver.messages()) == 3001


def test_a_sender_that_never_stops_cannot_keep_it_from_exiting(tmp_path):
    with Receiver(tmp_path / "a") as receiver, Sender(receiver.port) as sender:
        assert sender.deliver(pod_tag(), ["hello"])
        receiver.process.terminate()

        def has_exited():
            with contextlib.suppress(OSError):
                sender.socket.sendall(message(pod_tag(), ["more"]))
            return receiver.process.poll() is not None

        eventually(has_exited)
    assert receiver.process.returncode == 0
