"""The filter: on a recorded pod history, through pipes, and between two Forward connections."""

import asyncio
import json
import subprocess

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afterpod.filter import stdio
from afterpod.filter.enricher import Enricher
from afterpod.filter.forward_proxy import MESSAGE_BYTES, ForwardProxy
from afterpod.filter.pod_metadata import PodMetadata
from afterpod.forward.framing import Framer, open_message
from afterpod.history.pod_history import History, Policy
from afterpod.runtime.settings import Address
from afterpod.transport.forward_client import ForwardClient
from afterpod.transport.security import SecuritySettings
from support.product import AFTERPOD, afterpod, environment, eventually, free_port
from support.receiver import StrictReceiver
from support.replay import observe, replay, watch_lines
from support.roles import Filter
from support.sender import Sender, event_time, message, pod_tag

UID = "3e04614f-3b8f-4df2-9687-7b123dc3001a"
TAG = pod_tag("oom-killed", "train", UID)
HISTORY = History(Policy())
for scenario in ("oom-killed", "job-backoff", "liveness-kill", "name-reuse"):
    replay(watch_lines(scenario), HISTORY)


def through(format, *pieces, history=HISTORY):
    records = stdio.JsonLines if format == "json" else stdio.PackedMaps
    stream = records(Enricher(PodMetadata(history, format)))
    return b"".join(map(stream.feed, [*filter(None, pieces), b""]))


def facts_for(record):
    """The same in both formats, and with the record otherwise as it was."""
    from_json = json.loads(through("json", json.dumps(record).encode()))
    assert msgpack.unpackb(through("msgpack", msgpack.packb(record))) == from_json
    facts = from_json.pop("afterpod", None)
    assert from_json == record
    return facts


def test_a_deleted_pods_line_gets_its_exit_and_cause():
    facts = facts_for({"fluent_tag": TAG, "log": "allocating"})
    assert (facts["uid"], facts["phase"], facts["deleted"]) == (UID, "Failed", True)
    assert (facts["cause"], facts["last_exit"]["exit_code"]) == ("oom-killed", 137)


def test_a_line_gets_its_workload_and_its_pods_latest_warning():
    tag = pod_tag("job-backoff", "train-brlt7", "3c0c98ae-0845-4e8f-b86c-10900e7b7950")
    assert facts_for({"tag": tag})["workload"] == "job/train"
    tag = pod_tag("liveness-kill", "train", "ec52b59e-9af8-44a9-8412-d59130e1f571")
    assert facts_for({"tag": tag})["warning"]["reason"] == "Unhealthy"


def test_the_map_follows_the_watch():
    history = History(Policy())
    facts = PodMetadata(history, "json")
    enricher, phases = Enricher(facts), []
    for line in watch_lines("oom-killed"):
        facts.forget(observe(history, line))
        answer = json.loads(enricher.json_line(json.dumps({"tag": TAG}).encode()))
        phases.append(answer.get("afterpod", {}).get("phase"))
        assert "cause" not in answer.get("afterpod", {})
    assert list(dict.fromkeys(filter(None, phases))) == ["Pending", "Running", "Failed"]


def test_a_pod_is_found_by_path_or_map_and_never_by_a_reused_name():
    named = {"namespace_name": "oom-killed", "pod_name": "train", "container_name": "main"}
    started = HISTORY.identities.by_uid[UID].created
    for record in (
        {"tailed_path": f"/var/log/pods/oom-killed_train_{UID}/main/0.log"},
        {"kubernetes": {**named, "pod_id": UID}},
        {"kubernetes": named, "time": started},
    ):
        assert facts_for(record)["uid"] == UID
    assert facts_for({"kubernetes": named, "time": "2001-01-01T00:00:00Z"}) is None
    namesakes = [pod for pod in HISTORY.identities.by_uid.values() if pod.namespace == "name-reuse"]
    reused = {"namespace_name": "name-reuse", "pod_name": "train-worker-0"}
    assert facts_for({"kubernetes": reused, "time": max(pod.created for pod in namesakes)}) is None


def test_a_container_cannot_forge_its_pod_or_the_map():
    own = {"namespace_name": "team", "pod_name": "liar", "pod_id": "unknown"}
    assert facts_for({"tag": TAG, "path": TAG, "kubernetes": own}) is None
    record = {"afterpod": {"cause": "succeeded"}, "fluent_tag": TAG}
    for answer in (
        json.loads(through("json", json.dumps(record).encode())),
        msgpack.unpackb(through("msgpack", msgpack.packb(record))),
    ):
        assert answer["afterpod"]["cause"] == "oom-killed"
        assert answer["_afterpod"] == record["afterpod"]


def test_a_printed_path_does_not_outrank_fluents_own():
    own = "/var/log/pods/team_liar_0000/main/0.log"
    assert facts_for({"tailed_path": own, "path": TAG}) is None
    assert facts_for({"tailed_path": own, "tag": TAG}) is None
    assert facts_for({"tailed_path": TAG, "path": "/index.html"})["uid"] == UID
    assert facts_for({"fluent_tag": TAG, "path": own, "file": TAG})["uid"] == UID


def test_a_displaced_key_overwrites_no_other():
    record = {"afterpod": 1, "_afterpod": 2, "fluent_tag": TAG}
    for answer in (
        json.loads(through("json", json.dumps(record).encode())),
        msgpack.unpackb(through("msgpack", msgpack.packb(record))),
    ):
        assert (answer["__afterpod"], answer["_afterpod"], answer["afterpod"]["uid"]) == (1, 2, UID)


def test_other_fields_keep_their_bytes():
    start = (
        b'{ "tag":"%b", "n":1.50e0, "n":18446744073709551616, "log":"\\u00e9 \xff" ' % TAG.encode()
    )
    assert through("json", start + b"}\r\n").startswith(start + b',"afterpod":{')
    body = b"\xc4\x03tag" + msgpack.packb(TAG) + b"\xa1n\xcd\0\1" * 14 + b"\xa3log\xa1\xff"
    assert body + b"\xa8afterpod" in through("msgpack", b"\xde\0\x10" + body)


@settings(deadline=None)
@given(st.sampled_from(["json", "msgpack"]), st.lists(st.binary()))
def test_any_other_bytes_pass_unchanged(format, pieces):
    assert through(format, *pieces) == b"".join(pieces)


@pytest.mark.parametrize("format", ["json", "msgpack"])
def test_records_keep_their_order_however_the_bytes_come(format):
    pack = msgpack.packb if format == "msgpack" else lambda r: json.dumps(r).encode() + b"\n"
    odd = [[1], "text", {"tag": 5}, {"kubernetes": []}, {"tag": pod_tag()}, {}]
    known = pack({"tag": TAG})
    data = b"".join(pack(record) + known for record in odd)
    expected = b"".join(pack(record) + through(format, known) for record in odd)
    assert through(format, data) == expected != data
    assert through(format, *(bytes([byte]) for byte in data)) == expected


def test_a_line_over_the_limit_passes_and_the_next_is_enriched(monkeypatch):
    monkeypatch.setattr(stdio, "MAX_RECORD_BYTES", 200)
    known = json.dumps({"tag": TAG}).encode() + b"\n"
    pieces = [b"x" * 300, b"y", b"z\n" + known[:9], known[9:]]
    assert through("json", *pieces) == b"x" * 300 + b"yz\n" + through("json", known)


def test_forward_chunks_that_grow_are_split_and_keep_their_times():
    async def relay(data):
        [frame] = Framer().feed(data)
        client = ForwardClient(Address.parse(fluent.address), SecuritySettings())
        enricher = Enricher(PodMetadata(HISTORY, "msgpack"))
        assert await ForwardProxy(enricher, client, "enriched").handle(open_message(frame)) is None
        client.close()

    entries = [[[event_time(nanoseconds=n), {}], {"log": str(n)}] for n in range(10_000)]
    with StrictReceiver() as fluent:
        asyncio.run(relay(msgpack.packb([TAG, entries, {"chunk": "id"}])))
    assert len(fluent.sizes) > 1
    assert max(fluent.sizes) < MESSAGE_BYTES + 1000
    assert [(e.tag, e.time.nanoseconds, e.record["log"]) for e in fluent.entries] == [
        (f"enriched.{TAG}", n, str(n)) for n in range(10_000)
    ]
    assert {record["afterpod"]["cause"] for record in fluent.records} == {"oom-killed"}


def test_it_acknowledges_only_after_the_next_hop_has(tmp_path):
    port, next_port = free_port(), free_port()
    ends = "--listen", f"127.0.0.1:{port}", "--emit-to", f"127.0.0.1:{next_port}"
    with Filter(tmp_path, "--no-cluster", *ends) as running:
        with Sender(port) as sender:
            assert not sender.deliver("kube.a", ["nobody there"])
        with Sender(port) as sender:
            sender.socket.sendall(message("kube.a", ["asks for no ack"]))
        with StrictReceiver(next_port, acks=False) as fluent, Sender(port, timeout=0.5) as sender:
            eventually(lambda: fluent.entries)
            with pytest.raises(TimeoutError):
                sender.deliver("kube.a", ["waits"], "id")
            sender.socket.settimeout(30)
            fluent.acking.set()
            assert sender.reply() == {"ack": "id"}
            assert sender.deliver("enriched.kube.a", ["would go round for ever"])
        assert [record["log"] for record in fluent.records] == ["asks for no ack", "waits"]
        assert "narrow that output's Match" in running.log


@pytest.mark.parametrize("trouble", ["no kubeconfig there", "a server that refuses"])
def test_records_pass_while_the_watch_fails(trouble, tmp_path):
    path = tmp_path / "kubeconfig"
    if trouble == "a server that refuses":
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{free_port()}"}}],
        }
        path.write_text(json.dumps(config))
    running = Filter(tmp_path, "--kubeconfig", path).start(until="afterpod: ")
    try:
        assert running.answer({"tag": TAG}) == {"tag": TAG}
    finally:
        running.stop()


def test_a_signal_while_it_waits_for_the_watch_loses_nothing_in_the_pipe(tmp_path):
    flags = "--kubeconfig", tmp_path / "absent", "--wait-for-watch", "10m"
    running = Filter(tmp_path, *flags).start(until="afterpod: ")
    with running.process as process:
        process.stdin.write(b'{"log":"last"}\n')
        process.stdin.close()
        process.terminate()
        assert process.stdout.read() == b'{"log":"last"}\n'


def test_it_ends_with_its_input():
    data = msgpack.packb({"log": "one"}) * 50_000
    command = [*AFTERPOD, "filter", "--format", "msgpack"]
    done = subprocess.run(command, input=data, env=environment(), capture_output=True, check=True)
    assert done.stdout == data


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--listen unix:a", "go together"),
        ("--listen unix:a --emit-to unix:a", "own --listen"),
        ("--listen localhost:1 --emit-to 127.0.0.1:1", "own --listen"),
        ("--listen 0.0.0.0:1 --emit-to localhost:1", "own --listen"),
        ("--tag-prefix afterpod", "other kinds of record"),
        ("--tag-prefix afterpod.end.", "other kinds of record"),
        ("--tag-prefix kube", "other kinds of record"),  # before the tag `audit`
    ],
)
def test_settings_that_cannot_work_are_refused(flags, said, tmp_path):
    done = afterpod("filter", *flags.split(), check=False, cwd=tmp_path, input="")
    assert done.returncode == 2
    assert said in done.stderr
