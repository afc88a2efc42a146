"""The reader's shortcuts against the plain way: decode every record, sort, join, and search."""

import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from afterpod.archive import layout
from afterpod.archive.read import index
from afterpod.query.logs import reader
from afterpod.query.logs.partial_lines import LineJoiner
from afterpod.query.model import LogOptions, PageRequest, Scope
from afterpod.query.service import QueryService
from afterpod.records import Log, encode_lines
from afterpod.runtime import times
from afterpod.runtime.terminal_text import without_escapes

ALL = Scope()
TEXTS = st.lists(
    st.sampled_from([*'kisKIS \t\r"\\/.é É€\u212a\u017f\u0130\u0131\x07', "\x1b[1m", "ki", "kiss"]),
    max_size=6,
).map("".join)
PATTERNS = st.recursive(
    st.sampled_from([*'kisK"/éÉ€.$', "ki", "is", "kiss", r"\\", r"\t", r"\x07", "[ks]"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "{}{}",
                "{}|{}",
                "({})+{}",
                "({})?{}",
                "({}){{0}}{}",
                "(?i:{}){}",
                "(?!{}){}",
                "({}|){}",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)


def record(second, pod, text, partial=False):
    time = times.to_text((1_767_225_600 + second) * times.SECOND)
    return Log(time=time, namespace="ml", pod=pod, uid=pod, message=text, partial=partial)


PODS = st.sampled_from(["a", "b", None])
RECORDS = st.builds(record, st.integers(0, 4), PODS, TEXTS, st.sampled_from([0, 0, 0, 1]).map(bool))
FILES = st.lists(st.lists(RECORDS, min_size=1, max_size=12), min_size=1, max_size=3)


def append(root, number, records):
    path = layout.File(root, "ml", "logs", "2026-01-01", "main", number).path
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(encode_lines(records))


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with mock.patch.object(index, "BLOCK_BYTES", 200), mock.patch.object(reader, "BATCH_LINES", 3):
        yield


def service_with(folder, files):
    for number, records in enumerate(files):
        append(Path(folder), number, records)
    return QueryService([Path(folder)], warn=lambda _: None)


def logs(folder, files, options):
    batches = service_with(folder, files).logs(None, ALL, options).batches
    return [line for batch in batches for line in batch.lines]


def searched(lines, pattern):
    return [x for x in lines if pattern.search(without_escapes(x.message).removesuffix("\r"))]


def in_time_order(files):
    return sorted((line for records in files for line in records), key=lambda line: line.time)


@settings(max_examples=400, deadline=None)
@given(st.lists(TEXTS, max_size=8), PATTERNS, st.sampled_from([0, re.IGNORECASE]))
@example(["k\x1b[1mi", "\u212a\u0130", "KI"], "ki", re.IGNORECASE)
@example(["É"], "é", re.IGNORECASE)
@example(["KIs"], "(?i:ki)s", 0)
def test_a_search_finds_just_the_lines_that_match(texts, pattern, flags):
    lines = [record(0, "a", text) for text in texts]
    with tempfile.TemporaryDirectory() as at:
        options = LogOptions(grep=pattern, ignore_case=bool(flags))
        assert logs(at, [lines], options) == searched(lines, re.compile(pattern, flags))


@settings(max_examples=150, deadline=None)
@given(FILES, st.none() | PATTERNS, st.booleans(), st.sampled_from([1, 3000, 1 << 20]))
@example(
    [[record(0, "b", "x" * 200), record(2, "a", "ss")], [record(1, "a", "ki", True)]],
    "kiss",
    False,
    1,
)
def test_logs_gives_what_the_plain_way_does(files, pattern, ignores_case, room):
    joiner = LineJoiner()
    expected = [*joiner.add(in_time_order(files)), *joiner.unfinished()]
    if pattern:
        expected = searched(expected, re.compile(pattern, re.IGNORECASE * ignores_case))
    options = LogOptions(grep=pattern, ignore_case=bool(pattern) and ignores_case)
    with tempfile.TemporaryDirectory() as at, mock.patch.object(reader, "MAX_WAITING_BYTES", room):
        assert logs(at, files, options) == expected


@settings(max_examples=30, deadline=None)
@given(FILES, st.integers(1, 5), st.sampled_from([1, 1 << 20]))
def test_every_position_divides_the_log_exactly(files, size, room):
    for line in (expected := in_time_order(files)):
        line.partial = False
    with tempfile.TemporaryDirectory() as at, mock.patch.object(reader, "MAX_WAITING_BYTES", room):
        service = service_with(at, files)
        whole = service.log_page(None, ALL, LogOptions(), PageRequest())
        assert whole.lines == expected
        for place, cursor in enumerate(whole.cursors):
            page = service.log_page(
                None, ALL, LogOptions(), PageRequest(cursor, None, False, size, size)
            )
            assert page.lines == expected[max(place - size, 0) : place + size]


def test_a_search_does_not_try_the_lines_that_lack_its_literal_text(tmp_path):
    # On any of the first lines, this pattern would backtrack for years.
    options = LogOptions(grep="(.+.+)+ of (memory|disk)|killed", ignore_case=True)
    lines = [record(1, "a", "step " * 20)] * 200 + [record(1, "a", "Out Of Memory")]
    assert logs(tmp_path, [lines], options) == lines[-1:]
