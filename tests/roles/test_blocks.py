"""Lines sent as blocks get the same checks as entries, and only a willing receiver gets them."""

import itertools
import json
import socket

import msgpack
import pytest

from afterpod.forward import blocks
from afterpod.forward.record_encoder import entry_groups, message_of
from afterpod.loglines import NO_REDACTION, Line, Origin, encode
from support import writing
from support.sender import Receiver

_files = itertools.count()


def lines(*messages, namespace="team", pod="train", **more):
    each = [Line(writing.TIME, message, "stdout", **more) for message in messages]
    return encode(Origin(namespace, pod, container="main"), each, NO_REDACTION).data


def exchange(central, message):
    with socket.create_connection(("127.0.0.1", central.port), timeout=30) as connection:
        connection.sendall(message)
        reply = connection.recv(4096)
    return msgpack.unpackb(reply) if reply else None


def send_block(central, data, source, offset=0, folder="team"):
    return exchange(
        central, blocks.message_of_block(blocks.RelayedBlock(folder, source, offset, data))[1]
    )


def send_entries(central, data, source):
    groups, _ = entry_groups(data, "team", source, 0, ["log"])
    return [exchange(central, message_of(group)[1]) for group in groups]


def added_by(central, send):
    def written():
        return [(p.parent.name, p.read_bytes()) for p in central.archive.glob("*/*.logs.jsonl")]

    before = {folder: len(data) for folder, data in written()}
    send()
    return {
        folder: [json.loads(line) for line in data[before.get(folder, 0) :].splitlines()]
        for folder, data in written()
    }


def new_source():
    return f"aa:{next(_files):x}"


@pytest.fixture(scope="module", params=[(), ("--redact", "hunter2")], ids=["plain", "redacting"])
def central(request, tmp_path_factory):
    with Receiver(tmp_path_factory.mktemp("central") / "archive", *request.param) as daemon:
        yield daemon


ODD_LINES = {
    "none": b"",
    "another pod": lines("other", pod="eval"),
    "partial": lines("part", partial=True),
    "fields": lines("text", fields={"password": "hunter2"}),
    "escaped secret": lines("hunter2").replace(b"h", b"\\u0068"),
    "another namespace": lines("text", namespace="other"),
    "a second namespace": lines("text").replace(b'"}', b'","namespace":"other"}'),
    "a second kind": lines("text").replace(b'"pod"', b'"kind":"end","pod"'),
    "two origins": lines("text").replace(b',"pod"', b'}{"namespace":"team","pod"'),
    "a tag": lines("text").replace(b',"stream"', b',"tag":"","stream"'),
    "two texts": lines("text").replace(b'"}', b'","more"}'),
    "no such day": lines("text").replace(writing.TIME[5:10].encode(), b"02-30"),
    "bad UTF-8": lines("text").replace(b"text", b"\xff"),
    "too long": lines("text").replace(b"text", b"x" * (1 << 20) + b"x"),
    "not JSON": b"junk\n",
}


@pytest.mark.parametrize("odd", ODD_LINES.values(), ids=ODD_LINES)
def test_a_block_gives_the_same_records_as_its_entries(central, odd):
    data = lines("one 50%", 'é "}\n') + odd + lines("hunter2", "")
    source = new_source()
    as_entries = added_by(central, lambda: send_entries(central, data, source))
    as_block = added_by(central, lambda: send_block(central, data, source.replace("aa", "bb")))
    texts = [json.dumps(each, sort_keys=True) for each in (as_entries, as_block)]
    assert texts[0].replace('"aa', '"bb') == texts[1]
    assert len(as_block["team"]) >= 4
    assert ("hunter2" in texts[1]) == ("--redact" not in central.argv)


def test_ordinary_lines_are_not_decoded_one_by_one():
    data = lines("one", 'é "}\n') + ODD_LINES["partial"] + lines("two", pod="eval") + lines("3")
    parts = blocks.parts(blocks.RelayedBlock("team", "aa:bb", 0, data))
    assert [plain and plain.messages for _, plain in parts] == [
        ["one", 'é "}\n'],
        None,
        ["two", "3"],
    ]


def test_each_line_is_kept_once_however_blocks_and_entries_overlap(central):
    source, size = new_source(), len(lines("0"))

    def send():
        assert send_entries(central, lines(*"01"), source)[0]["afterpod_takes_blocks"] == 1
        for first, last in ((4, 6), (4, 6), (1, 8), (8, 9), (0, 9)):
            assert send_block(central, lines(*"012345678"[first:last]), source, first * size)

    assert [record["message"] for record in added_by(central, send)["team"]] == list("014523678")


@pytest.mark.parametrize(
    ("data", "source", "offset", "folder"),
    [
        (lines("text")[:-1], "aa:bb", 0, "team"),
        (lines("text"), 'a"a:bb', 0, "team"),
        (lines("text"), "aa:bb", -1, "team"),
        (lines("text"), "aa:bb", 0, "_no"),
    ],
)
def test_a_malformed_block_is_not_acknowledged(central, data, source, offset, folder):
    assert send_block(central, data, source, offset, folder) is None
