"""Cutting a log response into lines, resuming in it, and what may be sealed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from afterpod.loglines import MAX_LINE_CHARACTERS, Origin
from afterpod.runtime import times
from afterpod.sources.apilogs.line_splitter import LinePosition, LineSplitter, ResumeSeeker
from afterpod.sources.apilogs.run_progress import RunProgress

START = "2026-01-01T00:00:00.000000000Z"


def at(seconds):
    return times.shifted(START, seconds)


def served(lines, since=None):
    """As kubelet answers: file order, without the lines from before `since`."""
    wanted = [(t, text) for t, text in lines if not since or at(t) >= times.normalized(since)]
    return "".join(f"{at(t)} {text}\n" for t, text in wanted).encode()


@given(
    steps=st.lists(
        st.tuples(st.sampled_from([0, 0.3, 2]), st.booleans(), st.booleans()), min_size=1
    ),
    data=st.data(),
)
def test_resuming_anywhere_repeats_and_loses_nothing(steps, data):
    """With equal stamps, equal texts, and stderr lines that are stamped a little late."""
    lines, clock = [], 0
    for step, is_same_text, is_late in steps:
        clock += step
        late = 1e-6 * (len(lines) + 1) if is_late and step else 0
        lines.append((clock + late, "same" if is_same_text else f"line {len(lines)}"))
    whole = LineSplitter(START).feed(served(lines))
    taken = data.draw(st.integers(1, len(lines)))
    seeker, splitter = ResumeSeeker(whole[taken - 1].position), LineSplitter(START)
    body = served(lines, seeker.since)
    rest = [p for i in range(0, len(body), 7) for p in seeker.new(splitter.feed(body[i : i + 7]))]
    assert [(p.time, p.text) for p in rest] == [(p.time, p.text) for p in whole[taken:]]
    assert not seeker.has_lost_position


def test_a_mark_that_never_comes_shows_a_rotation_and_costs_no_line():
    [last] = LineSplitter(START).feed(served([(5, "old")]))
    seeker = ResumeSeeker(last.position)
    new = seeker.new(LineSplitter(START).feed(served([(5.5, "a"), (9, "b")])))
    assert [part.text for part in new] == [b"a", b"b"]
    assert seeker.has_lost_position


@pytest.mark.parametrize("step", [1000, 65536, 1 << 30])
def test_a_huge_line_is_cut_at_the_same_characters_however_it_arrives(step):
    text = "€" * MAX_LINE_CHARACTERS
    body, splitter = served([(0, text)]), LineSplitter(START)
    parts = [p for i in range(0, len(body), step) for p in splitter.feed(body[i : i + step])]
    assert parts == LineSplitter(START).feed(body)
    assert "".join(part.text.decode() for part in parts) == text
    assert [part.partial for part in parts] == [True, True, True, False]


def test_an_unfinished_line_is_told_from_kubelets_complaint():
    unfinished, failed = LineSplitter(START), LineSplitter(START)
    unfinished.feed(b"2026-01-01T02:00:01.5+02:00 50%\r")
    failed.feed(b"unable to retrieve container logs for containerd://1")
    assert unfinished.unfinished() == (at(1.5), 1, b"50%\r", True)
    assert unfinished.error_text is None
    assert failed.unfinished() is None
    assert failed.error_text.startswith("unable to retrieve")


@pytest.mark.parametrize("last_line", [b"", b"50%"])
def test_the_error_for_a_removed_container_is_no_part_of_its_log(last_line):
    splitter, stamp = LineSplitter(START), f"{START} ".encode() if last_line else b""
    splitter.feed(stamp + last_line + b'rpc error: code = NotFound desc = no container "6c0f"')
    splitter.drop_removal_notice("6c0f")
    assert splitter.error_text is None
    assert splitter.unfinished() == ((START, 1, last_line, True) if last_line else None)


READ_PROMPTLY = RunProgress(
    Origin("ml"),
    "id",
    started=at(0),
    finished=at(60),
    first_asked=at(2),
    first=LinePosition(at(20), 1, 0),
    last=LinePosition(at(60.5), 1, 0),
    records=2,
)


@pytest.mark.parametrize(
    ("changes", "read_until", "has_same_start", "reason"),
    [
        ({}, at(61), False, None),
        ({}, None, False, "log-gone"),
        ({}, at(30), False, "log-gone"),
        ({"finished": None}, at(61), False, "unproven"),
        ({"last": LinePosition(at(70), 1, 0)}, at(71), False, "unproven"),
        ({"first_asked": at(30)}, at(61), True, "unproven"),
        ({"first_asked": at(30), "first": LinePosition(at(0.9), 1, 0)}, at(61), False, None),
        ({"early_bytes": 500_000}, at(61), True, "unproven"),
        ({"file_bytes": 5 << 20}, at(61), True, None),
        ({"file_bytes": 5 << 20}, at(61), False, "unproven"),
        ({"was_rotated": True}, at(61), True, "unproven"),
        ({"failed_to_start": True, "records": 0}, None, False, None),
    ],
)
def test_only_a_run_that_is_beyond_doubt_is_sealed(changes, read_until, has_same_start, reason):
    flaw = replace(READ_PROMPTLY, **changes).flaw(read_until, True, has_same_start)
    assert (flaw and flaw.reason) == reason


def test_an_end_that_no_second_response_confirmed_is_not_sealed():
    assert READ_PROMPTLY.flaw(at(61), False, True).reason == "unproven"


def test_text_that_only_looks_like_a_stamp_is_no_time():
    line = b"2026-13-45T99:99:99.000000000Z text"
    assert LineSplitter(START).feed(line + b"\n") == [(START, 1, line, False)]
