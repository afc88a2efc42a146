"""Long jobs: early lines that only look fatal, and errors that a sample could miss."""

import json

import pytest

from afterpod.diagnosis.engine import diagnose
from afterpod.diagnosis.window import LogLine

LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.9]:25993"


def line_of(texts):
    finding = diagnose([LogLine(text) for text in texts], exit_code=1)
    return finding and finding.line


def steps(count):
    return [f"epoch 1 step {n} loss 0.{n}" for n in range(count)]


def traceback(error, frames=20, prefix=""):
    frame = ['  File "/app/lib.py", line 3, in f', "    return g(batch)", "           ^^^^^^^^"]
    top = ["Traceback (most recent call last):", '  File "/app/job.py", line 9, in <module>']
    return [prefix + text for text in (*top, *frame * frames, error)]


@pytest.mark.parametrize(
    "early",
    [
        ["/usr/bin/ld: cannot find -laio", "collect2: error: ld returned 1 exit status"],
        ["test.c:2:10: fatal error: libaio.h: No such file or directory"],
        ["● Loading model"],
        ["Diff in weights: 0.0003"],
        ["sample 17: FAIL", "  expected 42 but got 41"],
        ["✗ flash-attn not available"],
        ["data/train.csv:1041: expected 5 fields, saw 6"],
        ["not ok 3 - cache warm"],
        ["Failed tests:", "  warmup_a"],
        ["validation: 3 failed, 997 passed"],
        ["Exit code 2"],
        ["Process completed with exit code 1."],
        ["WARNING: running as root", "too many warnings, suppressing the rest"],
    ],
    ids=lambda texts: texts[-1],
)
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ([], None),
        (["job failed with exit code 1"], None),
        (["ERROR /ckpt is full"], "ERROR /ckpt is full"),
        (traceback("ValueError: 0 examples in test.csv"), "ValueError: 0 examples in test.csv"),
        (traceback(LOST), LOST),
    ],
    ids=["silent", "exit", "logged", "raised", "lost"],
)
def test_a_failed_check_is_forgotten_once_the_job_has_gone_to_work(early, ending, expected):
    assert line_of([*early, *steps(1000), *ending]) == expected


def test_an_item_that_failed_midway_explains_the_count_at_the_end():
    failed = "✗ shard 12: checksum mismatch"
    assert line_of([*steps(20), failed, *steps(900), "1 of 40 shards failed"]) == failed


@pytest.mark.parametrize("name", ["MemoryError", "socket.gaierror: [Errno -2] x", "lib.Stale: x"])
def test_a_long_traceback_far_from_the_end_keeps_its_exception_whatever_the_name(name):
    footer = [f"wandb: syncing file {n}" for n in range(600)]
    assert line_of([*steps(900), *traceback(name), *footer]) == name


@pytest.mark.parametrize("culprit", [0, 5, 31])
def test_the_culprit_is_found_among_the_tracebacks_of_many_local_ranks(culprit):
    texts = [text for _ in range(6) for text in ("WARNING skipping: OSError: bad", *steps(99))]
    for rank in range(32):
        texts += traceback("KeyError: 'a'" if rank == culprit else LOST, prefix=f"[rank{rank}]: ")
    assert line_of(texts) == f"[rank{culprit}]: KeyError: 'a'"


def test_a_ranks_own_timeout_beats_the_others_lost_connection():
    own = "subprocess.TimeoutExpired: Command 'sync' timed out after 5 seconds"
    texts = traceback(own, prefix="[rank0]: ") + traceback(LOST, prefix="[rank1]: ")
    assert line_of(texts) == f"[rank0]: {own}"


def test_a_wide_json_line_may_give_its_level_last():
    def entry(message, level):
        return json.dumps({"msg": message, "context": "x" * 450, "level": level})

    closing = [entry(f"closing connection {n}", "info") for n in range(300)]
    assert line_of([entry("disk is full", "fatal"), *closing]) == "disk is full"


@pytest.mark.parametrize("blank", ["\t", "[rank0]: \t\0", "\t" * 400 + "x"])
def test_rows_of_white_space_are_harmless(blank):
    indented = traceback("KeyError: 'a'", prefix="\t")
    assert line_of(["could not reach the cache", blank, *steps(5), *indented]) == "KeyError: 'a'"
