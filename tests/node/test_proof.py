"""What is enough for a seal. In each case the container finished in second 100."""

import pytest

from afterpod.sources.container_filter import excluded_streams
from afterpod.sources.node.container_run import CloseHistory, FileHistory
from afterpod.sources.node.node_source import NodeLogSettings
from afterpod.sources.node.proof import LastFile, Rotation, RunStatus, flaw_at_end, flaw_before

ROTATION = Rotation(NodeLogSettings().rotation_size, NodeLogSettings().rotation_files)
FINISHED = RunStatus(started=10, finished=100)
ON_THE_HOST = FINISHED._replace(runtime_started=5)
FORCE_DELETED = RunStatus(started=10, deleted=98)
MIB = 1 << 20


def last_file(*closes, found_closed=None, modified=50, size=9, live=True, writer=False, **history):
    """Each of `closes` is when the writer left, or a pair of when it came back and left."""
    closing = CloseHistory()
    if found_closed:
        closing.note_closed(found_closed, size, observed=False)
    for close in closes:
        if isinstance(close, tuple):
            closing.note_writer(close[0])
        closing.note_closed(close[1] if isinstance(close, tuple) else close, size, observed=True)
    known = FileHistory(1, "mark", "first", closing=closing, **history)
    return LastFile(known, size, modified, live, live, writer)


SEALED = {
    "closed as it finished": (last_file(100.4), FINISHED),
    "closed just before the runtime noted it": (last_file(99.9), FINISHED),
    "the runtime was back before it finished": (last_file(60, (70, 100.4)), FINISHED),
    "closed unseen, and the runtime never stopped": (last_file(found_closed=200), ON_THE_HOST),
    "closed early, and the runtime never stopped": (last_file(90), ON_THE_HOST),
    "removed unseen, too small to rotate": (last_file(modified=100.2, live=False), ON_THE_HOST),
    "large, and seen to be removed": (
        last_file(100.4, size=MIB, live=False, is_last=True),
        FINISHED,
    ),
    "force-deleted": (last_file(100.4, live=False, is_last=True), FORCE_DELETED),
    "no leases, but seen to close": (last_file(100.4, writer=None), FINISHED),
}
UNPROVEN = {
    "closed early": (last_file(90), FINISHED),
    "found closed early": (last_file(found_closed=90, modified=100), FINISHED),
    "the runtime stopped in its last second": (last_file(100.1, 104), FINISHED),
    "the runtime was back too late": (last_file(90, (100.5, 100.6)), FINISHED),
    "closed unseen, long after its last line": (last_file(found_closed=200), FINISHED),
    "closed unseen, in its last second": (last_file(found_closed=200, modified=100.2), FINISHED),
    "closed unseen, and the runtime had only just started": (
        last_file(found_closed=200, modified=99.6),
        FINISHED._replace(runtime_started=99.9),
    ),
    "closed unseen, and the runtime has been restarted": (
        last_file(found_closed=200, modified=100.2),
        FINISHED._replace(runtime_started=104),
    ),
    "drained long after it finished": (last_file(found_closed=200, modified=130), FINISHED),
    "the status is another run's": (last_file(500, modified=499), FINISHED),
    "removed unseen, large enough to rotate": (
        last_file(modified=100.2, size=MIB, live=False),
        ON_THE_HOST,
    ),
    "rotated, with no successor": (last_file(100.4, live=False, is_rotated=True), FINISHED),
    "force-deleted unseen": (last_file(found_closed=200, modified=100), FORCE_DELETED),
    "force-deleted while the runtime was down": (last_file(97, 120), FORCE_DELETED),
    "closed long before its deletion": (last_file(60), FORCE_DELETED),
    "no leases, and not seen to close": (last_file(modified=100.2, writer=None), FINISHED),
}


@pytest.mark.parametrize("case", SEALED)
def test_sealed(case):
    assert flaw_at_end(*SEALED[case], ROTATION) is None


@pytest.mark.parametrize("case", UNPROVEN)
def test_unproven(case):
    assert flaw_at_end(*UNPROVEN[case], ROTATION).reason == "unproven"


@pytest.mark.parametrize(
    ("follows", "previous", "first_line", "reason"),
    [
        ("first", None, 50, None),
        ("mark", "mark", 50, None),
        ("other", "mark", 50, "rotated-away"),
        ("first", "mark", 50, "rotated-away"),
        ("oldestof2", None, 10.5, None),
        ("oldestof2", None, 50, "unproven"),
        ("oldestof4", None, 10.5, "unproven"),
        ("oldestof4", None, 50, "rotated-away"),
    ],
)
def test_a_file_must_be_known_to_follow_the_one_before(follows, previous, first_line, reason):
    before = previous and FileHistory(1, previous, "first")
    flaw = flaw_before(FileHistory(2, "new", follows), before, first_line, FINISHED, ROTATION)
    assert (flaw and flaw.reason) == reason


def seen(at, size=9):
    return CloseHistory(at, True, size, is_watched=True)


@pytest.mark.parametrize(
    ("saved", "had_ended", "later", "is_sealed"),
    [
        (seen(100.4), True, CloseHistory(200, False, 9), True),
        (seen(100.4), False, CloseHistory(200, False, 9), False),  # it may have been reopened
        (seen(100.4), False, seen(100.5), True),
        (seen(100.1), False, seen(104), False),
        (seen(90), True, CloseHistory(200, False, 9), False),
        (seen(90, size=5), True, CloseHistory(200, False, 9), False),
    ],
)
def test_what_two_processes_saw_is_judged_together(saved, had_ended, later, is_sealed):
    history = FileHistory(1, "mark", "first", closing=saved.merged_with(later, had_ended))
    flaw = flaw_at_end(LastFile(history, 9, 50, True, True, False), FINISHED, ROTATION)
    assert (flaw is None) == is_sealed


@pytest.mark.parametrize(
    ("annotations", "excluded"),
    [
        ({"": "true"}, {"stdout", "stderr"}),
        ({"": "false"}, set()),
        ({"_stderr": "True"}, {"stderr"}),
        ({"-proxy": "true"}, set()),
        ({"": "true", "-main": "false"}, set()),
        ({"-main": "true", "_stdout-main": "false"}, {"stderr"}),
    ],
)
def test_the_most_specific_exclude_annotation_decides(annotations, excluded):
    named = {f"fluentbit.io/exclude{suffix}": value for suffix, value in annotations.items()}
    assert excluded_streams(named, "main") == excluded
