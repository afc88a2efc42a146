"""From a chunk's bytes to archived lines, with no I/O."""

import gzip
import json
import re

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afterpod.forward import fast_decoder, merged_decoder, tolerant_decoder
from afterpod.forward.container_names import origin_of_path
from afterpod.forward.framing import Framer, entry_slices, open_message, zstd
from afterpod.loglines import MAX_LINE_CHARACTERS, NO_REDACTION, Columns, Origin, Redactor, encode
from afterpod.sources.forward.handler import decode_lines
from support.sender import NEW_YEAR, UID, entry, event_time, message, pod_tag

ID = "ab" * 32
REDACTOR = Redactor([re.compile("^%b?"), re.compile(r"[a0]\s*")])
MAP = {"namespace_name": "team", "pod_name": "web", "pod_id": UID, "container_name": "app"}


class Pairs(list):
    """Packs as a map in which keys can repeat."""


def pack(value):
    packer = msgpack.Packer(unicode_errors="surrogateescape")
    if isinstance(value, Pairs):
        return packer.pack_map_header(len(value)) + b"".join(
            pack(x) for pair in value for x in pair
        )
    if isinstance(value, list):
        return packer.pack_array_header(len(value)) + b"".join(map(pack, value))
    return packer.pack(value)


def as_records(decoded):
    data = b"".join(encode(origin, lines, NO_REDACTION).data for origin, lines in decoded)
    return [json.loads(line) for line in data.decode().split("\n")[:-1]]


def archived(data):
    found = []
    for frame in Framer().feed(data):
        opened = open_message(frame)
        for entries, count in entry_slices(opened):
            found += as_records(decode_lines(opened.tag, entries, count))
    return found


def one(tag, record):
    (found,) = archived(pack([tag, [[event_time(), record]]]))
    return found


stamps = st.builds(event_time, st.integers(0, 2**32 - 3), st.integers(0, 10**9 - 1))
# The last are what the fast path's template gives a meaning.
texts = st.binary(max_size=40) | (st.text(max_size=40) | st.text('%b"\\n\n}')).map(str.encode)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.lists(st.tuples(stamps, texts, st.sampled_from(["stdout", "stderr"])), min_size=1),
    st.sampled_from(
        [(pod_tag(), {}), (pod_tag(), {"kubernetes": MAP}), ("x", {"kubernetes": MAP})]
    ),
    st.sampled_from([{}, {"time": "2026", "_p": "F"}, {"logtag": "F"}]),
    st.booleans(),
    st.booleans(),
)
def test_the_fast_and_the_tolerant_path_agree(lines, sender, extra, has_header, as_bin):
    tag, identity = sender
    entries = b"".join(
        pack([
            [time, {}] if has_header else time,
            {"stream": stream, "log": text if as_bin else text.decode(errors="surrogateescape")}
            | extra
            | identity,
        ])
        for time, text, stream in lines
    )  # fmt: skip
    origin, columns = fast_decoder.decode(tag, memoryview(entries), len(lines))
    ((same_origin, each),) = tolerant_decoder.decode(tag, memoryview(entries), 0)
    assert encode(origin, columns, NO_REDACTION) == encode(same_origin, each, NO_REDACTION)
    assert encode(origin, columns, REDACTOR) == encode(same_origin, each, REDACTOR)
    assert [record["message"] for record in as_records([(origin, columns)])] == [
        text.decode(errors="backslashreplace").removesuffix("\n") for _, text, _ in lines
    ]


def merged(printed, log="text", kubernetes=None, time="2026-01-01T00:00:00.1Z"):
    own = [("time", time), ("stream", "stderr"), ("_p", "F")] + [("log", log)] * (log is not None)
    pairs = own + printed + [("kubernetes", kubernetes)] * bool(kubernetes)
    return pack([event_time(), Pairs(pairs)])


def assert_same_as_tolerant(decoded, entries):
    ((origin, each),) = tolerant_decoder.decode(pod_tag(), entries, 0)
    for redactor in (NO_REDACTION, REDACTOR):
        assert encode(*decoded, redactor) == encode(origin, each, redactor)


@pytest.mark.parametrize("kubernetes", [None, MAP])
def test_merged_keys_have_a_fast_path(kubernetes):
    printed = [("level", "50% a"), ("time", 7), ("loss", 0.5), ("more", {"a": [None, True]})]
    records = [
        merged(printed, kubernetes=kubernetes),
        merged([], kubernetes=kubernetes, time="2026-01-01T00:00:00.123456789+00:00"),
        merged([("message", "}\n")], log=None, kubernetes=kubernetes),
        merged([(f"key{number}", number) for number in range(20)], kubernetes=kubernetes),
    ]
    entries = memoryview(b"".join(records))
    assert_same_as_tolerant(merged_decoder.decode(pod_tag(), entries, len(records)), entries)


printed_keys = st.sampled_from(
    ["a", "time", "stream", "log", "_p", "logtag", "kubernetes", "message", "MESSAGE", "path"]
)
printed_values = st.sampled_from(
    ["stdout", "P", "a\n", 1, 2**63, 1e300, float("nan"), float("inf"), None, b"bin", [{}], {1: 2}]
)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.lists(
        st.builds(
            merged,
            st.lists(st.tuples(printed_keys, printed_values), max_size=2),
            st.sampled_from(["text\n", None]),
            st.sampled_from([None, MAP]),
        ),
        min_size=1,
        max_size=2,
    )
)
def test_merged_keys_give_the_same_on_either_path(records):
    entries = memoryview(b"".join(records))
    if decoded := merged_decoder.decode(pod_tag(), entries, len(records)):
        assert_same_as_tolerant(decoded, entries)


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | texts
    | stamps
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(
            st.tuples(inner | st.sampled_from(["log", "stream", "kubernetes", "path"]), inner),
            max_size=4,
        ).map(Pairs)
    ),
)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(anything, st.booleans())
def test_a_bad_entry_does_not_affect_the_others(odd, has_time):
    odd = [event_time(), odd] if has_time else [odd]
    found = archived(pack([pod_tag(), [entry("before"), odd, entry("after")]]))
    assert len(found) == 3
    assert {"before", "after"} <= {
        record["message"] for record in found if record.get("pod") == "train"
    }
    assert all(record["kind"] == "log" for record in found)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress], ids=["gzip", "zstd"])
def test_joined_compressed_members_are_all_read(compress):
    members = compress(pack(entry("one"))) + compress(pack(entry("two")))
    name = "gzip" if compress is gzip.compress else "zstd"
    found = archived(pack([pod_tag(), members, {"compressed": name}]))
    assert [record["message"] for record in found] == ["one", "two"]


@pytest.mark.parametrize("size", [0, 1, 2, 3, 10**6])
def test_a_wrong_size_option_loses_nothing(size):
    found = archived(pack([pod_tag(), pack(entry("a")) + pack(entry("b")), {"size": size}]))
    assert [record["message"] for record in found] == ["a", "b"]


def test_a_chunk_larger_than_a_slice_is_whole_and_in_order():
    lines = [f"{number} {'x' * 1000}" for number in range(9000)]
    assert [record["message"] for record in archived(message(pod_tag(), lines))] == lines


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        (
            f"/var/log/pods/ns_a.b-c_{UID}/main/3.log",
            Origin("ns", "a.b-c", UID, container="main", restart=3),
        ),
        (
            f"x.y.var.log.pods.ns_a.0.log_{UID}.main.0.log",
            Origin("ns", "a.0.log", UID, container="main", restart=0),
        ),
        (
            f"ns_p_{UID}/c/0.log.20260101-120000.gz",
            Origin("ns", "p", UID, container="c", restart=0),
        ),
        (
            f"/var/log/containers/a.b_ns_my-app-{ID}.log",
            Origin("ns", "a.b", container="my-app", container_id=ID),
        ),
        (
            f"kube.var.log.containers.a.b_ns_app-{ID}.log",
            Origin("ns", "a.b", container="app", container_id=ID),
        ),
        (
            f"/c/{'p' * 213}_ns_app-{ID[:30]}.log",
            Origin("ns", "p" * 213, container="app", container_id=ID[:30]),
        ),
        (f"/c/{'p' * 245}_ns_ap.log", Origin("ns", "p" * 245)),
        (f"/var/log/pods/-_p_{UID}/c/0.log", None),
        (f"/var/log/pods/UPPER_p_{UID}/c/0.log", None),
        ("../../etc/passwd", None),
    ],
)
def test_paths_and_tags_name_their_pod(path, wanted):
    assert origin_of_path(path) == wanted


def test_the_path_outranks_the_map_and_the_map_is_the_last_resort():
    stale = MAP | {"pod_id": "the-old-pod", "annotations": {"secret": "hunter2"}}
    path = f"/var/log/pods/team_web_{UID}/app/1.log"
    assert one("app", {"log": "x", "path": path, "kubernetes": stale})["uid"] == UID
    assert one(pod_tag(), {"log": "x", "kubernetes": stale})["uid"] == UID
    assert one("app", {"log": "x", "kubernetes": MAP})["pod"] == "web"
    assert "hunter2" not in str(one("app", {"log": "x", "kubernetes": {"annotations": stale}}))


@pytest.mark.parametrize("tag", [pod_tag("team", "web", container="app"), "rewritten"])
def test_merged_keys_cannot_forge_a_kind_or_a_pod(tag):
    printed = [
        ("kind", "end"),
        ("namespace", "victim"),
        ("stream", "forged"),
        ("path", f"/var/log/pods/victim_other_{UID}/app/0.log"),
        ("kubernetes", MAP | {"namespace_name": "victim"}),
    ]
    found = one(tag, Pairs([("time", "t"), ("stream", "stdout"), *printed, ("kubernetes", MAP)]))
    assert (found["kind"], found["namespace"], found["pod"], found["stream"]) == (
        "log",
        "team",
        "web",
        "stdout",
    )
    assert json.loads(found["message"]) == dict(printed)


@pytest.mark.parametrize(
    "namespace", ["..", "../x", "/etc", ".afterpod", "_cluster", "a" * 64, "a\n"]
)
def test_a_map_with_no_valid_namespace_goes_to_other_with_its_tag(namespace):
    found = one("../tag", {"log": "kept", "kubernetes": MAP | {"namespace_name": namespace}})
    assert (found["namespace"], found["tag"], found["message"]) == ("_other", "../tag", "kept")


def test_fluentd_partial_lines_are_joined_per_stream_even_inside_a_character():
    pieces = [
        ("stdout", "P", b"caf\xc3"),
        ("stderr", "F", b"oops"),
        ("stdout", "F", b"\xa9"),
        ("stdout", "P", b"50%"),
    ]
    found = archived(
        message(pod_tag(), [{"stream": s, "logtag": mark, "log": text} for s, mark, text in pieces])
    )
    assert [(r["message"], r.get("partial")) for r in found] == [
        ("café", None),
        ("oops", None),
        ("50%", True),
    ]


def test_a_line_over_the_limit_is_split_and_marked():
    line = "é" * (2 * MAX_LINE_CHARACTERS + 5)
    found = archived(message(pod_tag(), [line]))
    assert [record.get("partial") for record in found] == [True, True, None]
    assert "".join(record["message"] for record in found) == line


def test_a_record_nested_too_deeply_is_kept_as_text_without_its_annotations():
    deep = "core"
    for _ in range(150):
        deep = [deep]
    found = one(pod_tag(), {"log": "text", "deep": deep, "kubernetes": {"annotations": "hunter2"}})
    assert found["namespace"] == "_other"
    assert "limit of 100" in found["fields"]["unreadable"]
    assert "text" in found["message"]
    assert "hunter2" not in found["message"]


@pytest.mark.parametrize(
    ("time", "wanted"),
    [
        (NEW_YEAR, "00.000000000Z"),
        (NEW_YEAR + 0.25, "00.250000000Z"),
        ([event_time(NEW_YEAR, 7), {}], "00.000000007Z"),
    ],
)
def test_message_mode_takes_every_form_of_time(time, wanted):
    (found,) = archived(pack([pod_tag(), time, {"log": "x"}]))
    assert found["time"] == f"2026-01-01T00:00:{wanted}"


@pytest.mark.parametrize("streams", [["stdout", "stdout"], ["stdout", "stderr"]])
def test_a_percent_sign_in_a_name_or_a_line_stays_text(streams):
    origin = Origin("ml", "train", workload="job/%b", cluster="100%")
    columns = Columns([b"2026-01-01T00:00:00.000000000Z"] * 2, streams, ["50%", "%b %d\n%"])
    assert encode(origin, columns, NO_REDACTION) == encode(origin, columns.each(), NO_REDACTION)
