"""Senders that name the pod, or carry the line, in their own way."""

import itertools

import msgpack
import pytest

from afterpod.forward import fast_decoder, tolerant_decoder
from afterpod.loglines import NO_REDACTION, Origin, encode
from afterpod.query.logs.partial_lines import LineJoiner
from afterpod.records import decode_line
from afterpod.sources.forward.handler import decode_lines
from support.fluent import Fluent, needs
from support.product import afterpod, eventually
from support.sender import UID, Receiver, entry, pod_tag

ID = "ab" * 32
DOCKER_NAME = f"k8s_app_web.1_team_{UID}_2"
BY_DOCKER = Origin("team", "web.1", UID, container="app", restart=2)
BY_ID = Origin("team", "web.1", container="app", container_id=ID)
MAP = {"namespace_name": "team", "pod_name": "web", "pod_id": UID, "container_name": "app"}
VIAQ = {"@timestamp": "2026-01-01T00:00:00+00:00", "level": "unknown", "log_type": "application"}
VIAQ_6 = {"container_id": f"cri-o://{ID}", "container_iostream": "stderr"}


def packed(sent):
    return memoryview(b"".join(msgpack.packb(entry(record)) for record in sent))


def archived(tag, *sent):
    """The records of one chunk, by whichever path the server would take."""
    decoded = decode_lines(tag, packed(sent), len(sent))
    data = b"".join(encode(origin, lines, NO_REDACTION).data for origin, lines in decoded)
    return list(map(decode_line, data.splitlines()))


def printed(tag, *chunks):
    joiner = LineJoiner()
    lines = joiner.add([record for chunk in chunks for record in archived(tag, *chunk)])
    return [line.message for line in lines + joiner.unfinished()]


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [
        (f"kube.team.web.1.app.{ID}", BY_ID),
        (f"kube.team.web.1.app-{ID}", BY_ID),
        (f"kube.web.1_team_app-{ID}.log", BY_ID),
        (f"mine.team.web.app.{ID}", Origin("team", "web", container="app", container_id=ID)),
        ("kube.team.web.1.app", Origin("team", "web.1", container="app")),
        ("k8s_container.team.web.app", Origin("team", "web", container="app")),
        (DOCKER_NAME, BY_DOCKER),
        (f"docker./{DOCKER_NAME}_0a1b2c3d.{ID[:12]}", BY_DOCKER),
    ],
)
def test_a_tag_names_its_pod_on_both_paths(tag, wanted):
    assert fast_decoder.decode(tag, packed(["x"]), 1)[0] == wanted
    assert [origin for origin, _ in tolerant_decoder.decode(tag, packed(["x"]), 0)] == [wanted]


@pytest.mark.parametrize(
    ("tag", "record"),
    [
        ("kube.var.log.syslog.log", "x"),
        ("app.team.web.app", "x"),
        (f"my.logs.team.web.app.{ID}", "x"),  # `logs` could be a prefix or a namespace
        ("kube.node.journal.kubelet", {"log": "x"}),
        (f"k8s_app_web_-_{UID}_0", "x"),
        ("docker", {"log": "x", "container_name": "/registry"}),
    ],
)
def test_a_tag_that_may_mean_something_else_names_no_pod(tag, record):
    (line,) = archived(tag, record)
    assert (line.namespace, line.tag, line.message) == ("_other", tag, "x")


def test_the_map_outranks_a_tag_of_unknown_order_and_a_printed_docker_name():
    sent = {"stream": "stdout", "log": "x", "kubernetes": MAP}
    for record in (sent, {"container_name": f"k8s_a_other_victim_{UID}_0"} | sent):
        (line,) = archived(f"kube.web.team.app.{ID}", record)
        assert (line.namespace, line.pod) == ("team", "web")


@pytest.mark.parametrize(
    ("record", "stream"),
    [
        (VIAQ | {"kubernetes": MAP, "docker": {"container_id": ID}}, None),
        (VIAQ | {"kubernetes": MAP | {"docker_id": ID}, "stream": "stderr"}, "stderr"),
        (
            VIAQ | {"kubernetes": MAP | VIAQ_6},
            "stderr",
        ),
        ({"stream": "stdout", "kubernetes": MAP, "docker": {"container_id": ID}}, "stdout"),
    ],
)
def test_a_line_under_message_is_the_line(record, stream):
    (line,) = archived("kubernetes", {"message": "no address"} | record)
    assert (line.message, line.pod, line.container_id) == ("no address", "web", ID)
    assert line.stream == stream


def test_a_json_line_that_the_sender_parsed_keeps_all_its_keys():
    keys = {"message": "hi", "level": "warn"}
    merged = {"stream": "stdout", "_p": "F"} | keys
    lines = printed(pod_tag(), [merged, VIAQ | {"structured": keys}])
    assert lines == ['{"message":"hi","level":"warn"}'] * 2


def test_dockers_fluentd_driver_gives_the_pod_the_stream_and_whole_lines():
    sent = {"container_id": ID, "container_name": f"/{DOCKER_NAME}", "source": "stderr"}
    part = sent | {"partial_message": "true", "partial_id": "7", "partial_last": "false"}
    (line,) = archived(ID[:12], sent | {"log": "x"})
    assert (line.pod, line.uid, line.restart, line.stream) == ("web.1", UID, 2, "stderr")
    pieces = [part | {"log": b"caf\xc3"}], [part | {"log": b"\xa9", "partial_last": "true"}]
    assert printed(ID[:12], *pieces, [sent | {"log": "next"}]) == ["café", "next"]


def test_dockers_journald_driver_gives_the_pod_the_stream_and_whole_lines():
    sent = {"CONTAINER_NAME": DOCKER_NAME, "PRIORITY": "3"}
    first = sent | {"MESSAGE": "one ", "CONTAINER_PARTIAL_MESSAGE": "true"}
    (line,) = archived("journal", first, sent | {"MESSAGE": "line"})
    assert (line.pod, line.stream, line.message) == ("web.1", "stderr", "one line")


def piece(data, is_last=False, key="logtag"):
    return {"stream": "stdout", key: "F" if is_last else "P", "log": data}


def test_a_line_is_whole_wherever_three_chunks_divide_it():
    text = "é█😀x"
    data = text.encode()
    for first, second in itertools.combinations_with_replacement(range(len(data) + 1), 2):
        chunks = [piece(data[:first])], [piece(data[first:second])], [piece(data[second:], True)]
        assert printed(pod_tag(), *chunks) == [text]


def test_fluent_bits_multiline_parser_can_give_up_inside_a_character():
    chunks = [piece(b"50% \xe2", key="_p")], [piece(b"\x96\x88", key="_p")], ["next"]
    assert printed(pod_tag(), *chunks) == ["50% █", "next"]


def test_printed_escapes_and_bytes_that_nothing_completes_stay_as_they_are():
    assert printed(pod_tag(), [piece(rb"b'\xc3")], [piece(rb"\xa9'", True)]) == [r"b'\xc3\xa9'"]
    assert printed(pod_tag(), [piece(b"a\xe2\x96")], [piece(b"b", True)]) == [r"a\xe2\x96b"]
    assert printed(pod_tag(), [piece(b"a\xe2")]) == [r"a\xe2"]


def test_a_split_character_survives_a_kill_between_its_chunks(tmp_path):
    archive = tmp_path / "archive"
    for sent in (piece(b"epoch \xe2\x96"), piece(b"\x88 done", True)):
        with Receiver(archive) as receiver:
            receiver.deliver(pod_tag(), [sent])
            receiver.kill()
    assert afterpod("logs", "train", "--archive", archive).stdout == "epoch █ done\n"


@needs("fluent-bit")
def test_real_fluent_bit_with_tag_regex_and_a_character_split_between_chunks(tmp_path):
    log = tmp_path / f"web.1_team_app-{ID}.log"
    log.write_bytes(b"2026-01-01T00:00:00.5Z stdout P 50% \xe2\n")
    (tmp_path / "parsers.conf").write_text(
        "[PARSER]\n  Name cri\n  Format regex\n"
        "  Regex ^(?<time>[^ ]+) (?<stream>stdout|stderr) (?<logtag>[^ ]*) (?<message>.*)$\n"
    )
    with Receiver(tmp_path / "archive") as receiver:
        config = (
            f"[SERVICE]\n  Flush 0.2\n  Parsers_File {tmp_path}/parsers.conf\n"
            f"[INPUT]\n  Name tail\n  Path {log}\n  Read_from_Head On\n  Parser cri\n"
            "  Tag kube.<ns>.<pod>.<container>.<id>\n"
            "  Tag_Regex (?<pod>[^_/]+)_(?<ns>[^_/]+)_(?<container>[^/]+)-(?<id>\\h{64})\\.log$\n"
            f"[OUTPUT]\n  Name forward\n  Match *\n  Port {receiver.port}\n"
        )
        with Fluent("fluent-bit", config, tmp_path):
            eventually(receiver.messages)
            with log.open("ab") as file:
                file.write(b"2026-01-01T00:00:01.5Z stdout F \x96\x88 done\n")
            eventually(lambda: any("done" in text for text in receiver.messages()))
    logs = afterpod("logs", "web.1", "-n", "team", "--archive", receiver.archive)
    assert logs.stdout == "50% █ done\n"
