from hypothesis import given, settings
from hypothesis import strategies as st

from afterpod.loglines import NO_REDACTION, Columns, Origin, encode
from afterpod.sources.cri import CriParser

START = "2026-01-01T00:00:00.000000000Z"

zones = st.shared(st.sampled_from([b"Z", b"+00:00", b"+05:30", b"-11:00"]))
clocks = st.sampled_from([b"2026-03-01T01:00:00.5", b"2026-03-01T20:00:01.123456789"])
usual_times = st.tuples(clocks, zones).map(b"".join)
odd_times = st.sampled_from(
    [
        b"2026-03-01T10:00:02Z",
        b"2026-03-01T12:00:03.1+02:00",
        b"2026-03-01T12:00:03.1+99:00",
        b"1970-01-01T00:00:00.1+02:00",
        b"2026-02-30T10:00:00.1Z",
        b"x" * 25,
    ]
)
texts = st.lists(
    st.sampled_from([b"a", b" ", b"\r", b"\xc3", b"\xa9", b'"', b"\\", b"Z stdout F "]), max_size=5
).map(b"".join)


def lines(times, streams=(b"stdout", b"stderr"), marks=(b"F", b"P")):
    parts = st.tuples(times, st.sampled_from(streams), st.sampled_from(marks), texts)
    return parts.map(b" ".join)


usual = lines(usual_times)
odd = lines(usual_times | odd_times, (b"stdout", b"stdin!"), (b"F", b"P:x", b"?")) | texts


def encoded(found):
    return encode(Origin("ml"), found, NO_REDACTION).data if found else b""


@settings(max_examples=150, deadline=None)
@given(st.lists(st.lists(usual, min_size=1) | st.lists(usual | odd, min_size=1), max_size=4))
def test_blocks_give_the_same_as_single_lines_also_through_a_restart(blocks):
    saved = {}
    quick, slow = CriParser(START, saved), CriParser(START)
    for block in blocks:
        quick = CriParser(quick.last_time, saved)
        # A block with an unreadable line is parsed line by line.
        *one_by_one, _ = slow.feed(b"\n".join([*block, b"unreadable\n"]))
        assert encoded(quick.feed(b"\n".join(block) + b"\n")) == encoded(one_by_one)
    assert quick.flush() == slow.flush()


@given(st.lists(usual), lines(usual_times, marks=[b"F"]))
def test_pieces_bad_bytes_and_local_times_stay_on_the_fast_path(block, last):
    assert isinstance(CriParser(START).feed(b"\n".join([*block, last, b""])), Columns)
