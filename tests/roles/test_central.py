"""One afterpod feeds another: each record once, and only valid ones."""

import itertools
import random
import shutil
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterpod.forward.ranges import MAX_RANGES_PER_FILE, ReceivedRanges
from support import writing
from support.fluent import Fluent, needs
from support.product import eventually, free_port
from support.receiver import StrictReceiver
from support.replay import CAUSES
from support.roles import emitter, import_scenarios, without
from support.sender import IS_LONG, Receiver, pod_tag

_files = itertools.count()


def sent(kind="log", namespace="team", origin=None, **fields):
    common = {"time": writing.TIME, "kind": kind, "namespace": namespace, "pod": "train"}
    own = {"end": {"phase": "Failed", "cause": "error"}}.get(kind, {})
    origin = origin or f"aa:{next(_files):x}:0:100"
    return {**common, "message": "text", **own, "origin": origin, **fields}


def numbered(*numbers):
    return [sent(message=str(n), origin=f"bb:cc:{n * 100}:{n * 100 + 100}") for n in numbers]


def count_of(daemon, outcome):
    wanted = f'afterpod_received_records_total{{outcome="{outcome}"}} '
    lines = daemon.get("/metrics")[1].splitlines()
    return sum(float(line.removeprefix(wanted)) for line in lines if line.startswith(wanted))


@pytest.fixture(scope="module")
def central(tmp_path_factory):
    with Receiver(tmp_path_factory.mktemp("central") / "archive", "--redact", "hunter2") as daemon:
        yield daemon


def test_the_central_archive_has_just_what_the_node_has(tmp_path):
    kept = import_scenarios(tmp_path / "node", *CAUSES)
    with (
        Receiver(tmp_path / "central") as central,
        emitter(tmp_path / "node", f"127.0.0.1:{central.port}", "--emit-kinds", "all"),
    ):
        eventually(lambda: len(central.records()) >= len(kept))
    assert without("via", central.records()) == kept


def test_exactly_once_while_both_sides_are_killed(tmp_path):
    rounds = 30 if IS_LONG else 4
    lines = [f"{number:0100}" for number in range(rounds * 12_000)]
    with writing.opened(tmp_path / "node") as writer:
        writer.commit([writing.lines("team", lines)])
    central = Receiver(tmp_path / "central")
    node = emitter(tmp_path / "node", f"127.0.0.1:{central.port}", "--emit-kinds", "all")

    def size(daemon):
        return sum(file.stat().st_size for file in daemon.archive.glob("team/*.jsonl"))

    with central, node:
        for victim in itertools.islice(itertools.cycle([central, node]), rounds):
            goal = min(size(central) + random.randrange(1, 1 << 20), size(node))
            eventually(lambda goal=goal: size(central) >= goal, 60)
            victim.kill()
            victim.start()
        eventually(lambda: size(central) >= size(node) and lines[-1] in central.messages(), 120)
    assert central.messages() == lines


def test_a_duplicate_is_detected_in_any_batch_and_after_a_crash(tmp_path):
    with Receiver(tmp_path / "central") as central:
        for numbers in ([4, 5], [0, 1], [5, 6, 6, 1]):
            central.deliver("afterpod.log.team", numbered(*numbers))
        central.kill()
        central.start()
        central.deliver("afterpod.log.team", numbered(*range(8)))
        assert central.messages() == list("45016237")


def test_two_afterpods_that_feed_each_other_keep_each_record_once(tmp_path):
    one, other = Receiver(tmp_path / "one"), Receiver(tmp_path / "other")
    for sender, receiver in ((one, other), (other, one)):
        sender.argv += ["--emit-to", f"127.0.0.1:{receiver.port}", "--emit-kinds", "all"]
    with one, other:
        one.deliver(pod_tag(), ["from one"])
        other.deliver(pod_tag(), ["from the other"])
        eventually(lambda: count_of(one, "own") and count_of(other, "own"))
    assert sorted(one.messages()) == sorted(other.messages()) == ["from one", "from the other"]


def test_its_own_records_that_come_back_are_dropped(tmp_path):
    kept = import_scenarios(tmp_path / "archive", "oom-killed")
    with (
        StrictReceiver() as fluent,
        Receiver(tmp_path / "archive", "--emit-to", fluent.address, "--emit-kinds", "all") as d,
    ):
        eventually(lambda: len(fluent.entries) == len(kept))
        for tag, _, record in fluent.entries:
            d.deliver(tag, [record])
    assert d.records() == kept


@pytest.mark.parametrize("has_middle", [False, True])
def test_an_archive_that_began_as_a_copy_of_the_senders_gets_the_rest(tmp_path, has_middle):
    with writing.opened(tmp_path / "node") as writer:
        writer.commit([writing.lines("team", ["copied"]), writing.ending("team", "copied")])
        writer.apply_intent()
        shutil.copytree(tmp_path / "node", tmp_path / "central")
        writer.commit([writing.lines("team", ["same file"]), writing.ending("team", "later")])
    with writing.opened(tmp_path / "node") as writer:
        writer.commit([writing.lines("team", ["next file"])])
    with ExitStack() as running:
        onward = "--emit-to", running.enter_context(StrictReceiver()).address
        central = receiver = running.enter_context(Receiver(tmp_path / "central", *onward))
        if has_middle:
            flags = "--emit-to", f"127.0.0.1:{central.port}", "--emit-kinds", "all"
            receiver = running.enter_context(Receiver(tmp_path / "middle", *flags))
        with emitter(tmp_path / "node", f"127.0.0.1:{receiver.port}", "--emit-kinds", "all"):
            eventually(lambda: "next file" in central.messages() and central.records(pod="later"))
    assert central.messages() == ["copied", "same file", "next file"]
    assert [end["pod"] for end in central.records(kind="end")] == ["copied", "later"]


def test_a_relay_sends_other_namespaces_while_the_receiver_cannot_write_one(tmp_path):
    central, backlog = Receiver(tmp_path / "central"), ["x" * 10_000] * 1000  # over every buffer
    flags = "--emit-to", f"127.0.0.1:{central.port}", "--emit-kinds", "all"
    with central, Receiver(tmp_path / "node", *flags) as node:
        (central.archive / "bad").touch()
        node.deliver(pod_tag("bad"), ["held"])
        eventually(lambda: "namespace bad" in central.log)
        node.deliver(pod_tag("bad"), [*backlog, "waits"])
        node.deliver(pod_tag("good"), ["stored"])
        eventually(lambda: central.messages("good"))  # long before the first ack is overdue
        (central.archive / "bad").unlink()
        eventually(lambda: "waits" in central.messages("bad"))
    assert central.messages() == ["held", *backlog, "waits", "stored"]


RELAYS = {
    "fluent-bit": """
[INPUT]
    Name forward
    Listen 127.0.0.1
    Port {port}
[OUTPUT]
    Name forward
    Match *
    Port {central}
[OUTPUT]
    Name forward
    Match *
    Port {central}
[OUTPUT]
    Name forward
    Match *
    Port {node}
""",
    "fluentd": "<source>\n@type forward\nbind 127.0.0.1\nport {port}\n</source>\n"
    + "<match afterpod.**>\n@type copy\n"
    + "".join(
        f"<store>\n@type forward\n<server>\nhost 127.0.0.1\nport {{{name}}}\n</server>\n"
        "<buffer>\nflush_interval 1\n</buffer>\n</store>\n"
        for name in ("central", "central", "node")
    )
    + "</match>\n",
}


@pytest.mark.parametrize("program", [pytest.param(name, marks=needs(name)) for name in RELAYS])
def test_through_a_fluent_that_sends_everything_twice_and_back(program, tmp_path):
    kept = import_scenarios(tmp_path / "node", "oom-killed", "job-backoff")
    port, central = free_port(), Receiver(tmp_path / "central")
    node = Receiver(tmp_path / "node", "--emit-to", f"127.0.0.1:{port}", "--emit-kinds", "all")
    config = RELAYS[program].format(port=port, central=central.port, node=node.port)
    with central, node, Fluent(program, config, tmp_path):
        eventually(lambda: count_of(central, "repeat") == count_of(node, "own") == len(kept), 60)
    assert node.records() == kept
    assert sorted(map(repr, without("via", central.records()))) == sorted(map(repr, kept))


@pytest.mark.parametrize(
    ("tag", "record"),
    [
        (pod_tag("forged"), sent("end", "forged")),
        ("enriched.afterpod.end.forged", sent("end", "forged")),
        ("afterpod.end.forged.more", sent("end", "forged")),
        ("afterpod.end.forged", sent("end", "forged", stream="stdout")),
        ("afterpod.log.forged", sent("end", "forged")),
        ("afterpod.end.forged", sent("end", "elsewhere")),
        ("afterpod.end.forged", sent("end", "../forged")),
        ("afterpod.end.forged", sent("end", "forged", cause="bad luck")),
        ("afterpod.end.forged", sent("end", "forged", time="yesterday")),
        ("afterpod.end.forged", sent("end", "forged", containers=[{"name": "a", "started": "x"}])),
        ("afterpod.end.forged", sent("end", "forged", origin="a:b:c:d")),
        ("afterpod.news.forged", sent("news", "forged")),
    ],
)
def test_an_invalid_record_is_kept_only_as_a_line(tag, record, central):
    before = len(central.records(kind="log"))
    central.deliver(tag, [record])
    assert len(central.records(kind="log")) == before + 1
    assert not [r for r in central.records() if r["kind"] != "log" and r["namespace"] != "team"]
    folders = {path.name for path in central.archive.iterdir()}
    assert folders <= {".afterpod", "_other", "forged", "team"}


def test_a_bad_record_does_not_affect_the_others(central):
    lines = [sent(pod="mixed"), sent(pod="mixed", restart="first"), sent(pod="mixed", host="n1")]
    central.deliver("afterpod.log.team", lines)
    assert [r.get("fields") for r in central.records("team", pod="mixed")] == [None, {"host": "n1"}]
    assert [r for r in central.records("_other") if r.get("fields", {}).get("pod") == "mixed"]


def test_received_text_is_redacted(central):
    central.deliver("afterpod.log.team", [sent(pod="secret", message="is hunter2")])
    central.deliver("afterpod.log.team", [sent(pod="secret", fields={"key": ["hunter2"]})])
    run = {"container": "main", "restart": 0, "termination_message": "hunter2"}
    central.deliver("afterpod.exit.team", [sent("exit", pod="secret", **run)])
    probe = {"type": "Warning", "reason": "Unhealthy", "count": 1, "event_uid": "e"}
    probe |= {"object": {"kind": "Pod", "name": "secret"}, "message": "probe failed: hunter2"}
    central.deliver("afterpod.event.team", [sent("event", pod="secret", **probe)])
    central.deliver("afterpod.end.team", [sent("end", pod="secret", message="said hunter2")])
    text = repr(central.records("team", pod="secret"))
    assert (text.count("hunter2"), text.count("[redacted]")) == (0, 5)


def test_a_nodes_own_expiry_is_no_gap_at_the_centre(central):
    gaps = [sent("gap", reason=reason, files="logs") for reason in ("max-size", "unsent")]
    central.deliver("afterpod.gap.team", gaps)
    assert [gap["reason"] for gap in central.records(kind="gap")] == ["unsent"]


@given(st.lists(st.lists(st.integers(0, 30), min_size=1)))
def test_ranges_take_each_record_once_across_restarts(chunks):
    saved, seen = {}, set()
    for chunk in chunks:
        taken = ReceivedRanges(saved)
        expected = [n not in seen and not seen.add(n) for n in chunk]
        assert taken.take("w:f", [n * 7 for n in chunk], [n * 7 + 7 for n in chunk]) == expected
        saved |= taken.take_changes()


def test_past_their_limits_ranges_repeat_records_rather_than_lose_them():
    taken = ReceivedRanges({}, max_files=2)
    starts = list(range(0, 2 * (MAX_RANGES_PER_FILE + 1), 2))
    assert all(taken.take("w:holes", starts, [start + 1 for start in starts]))
    assert taken.take("w:holes", [2, 0, 3], [3, 1, 4]) == [False, True, True]
    taken.take("w:second", [0], [1])
    taken.take("w:third", [0], [1])
    assert taken.take_changes()["taken/w:holes"] is None
    assert taken.take("w:holes", [2], [3]) == [True]
