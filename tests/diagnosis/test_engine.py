"""The window's bounds, termination messages, signatures and peers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afterpod.diagnosis.engine import EXCERPT_LINES, OMITTED, diagnose, find_suspects
from afterpod.diagnosis.formats.table import FORMATS
from afterpod.diagnosis.peers import Peer
from afterpod.diagnosis.sampling import LINE_CHARS, ORDINARY_CHARS, WINDOW_CHARS, WINDOW_LINES
from afterpod.diagnosis.window import QUOTED_CHARS, LogLine, read_window

HEADER = "Traceback (most recent call last):"


def log(*texts):
    return [LogLine(text) for text in texts]


def raised(message, code="main()"):
    return log(HEADER, '  File "/app/job.py", line 9, in <module>', f"    {code}", message)


def uploads(count):
    return log(*(f"tracker: uploaded file {n}" for n in range(count)))


def test_an_error_counts_only_inside_the_window():
    error = raised("KeyError: 'a'")
    assert diagnose(log("x") * 5000 + error + uploads(WINDOW_LINES - 4)).position == 5003
    assert diagnose(error + uploads(WINDOW_LINES)) is None


def passing(count):
    return log(*(f"--- PASS: TestError{n} (0.00s)" for n in range(count)))


def test_a_summary_leads_to_a_failed_test_anywhere_in_the_window():
    failure = log("--- FAIL: TestSum (0.00s)", "    sum_test.go:9: got 3, want 4")
    summary = log("FAIL\tacme/sum\t0.1s")
    assert diagnose(passing(9) + failure + passing(WINDOW_LINES - 3) + summary).position == 10
    assert diagnose(failure + passing(WINDOW_LINES) + summary).line == summary[0].text


@pytest.mark.parametrize(("distance", "is_found"), [(0, True), (100, False)])
def test_an_error_far_above_a_builds_summary_counts_only_if_it_failed_a_step(distance, is_found):
    error = log("fatal: repository 'a' does not exist") + passing(distance)
    step = log("make[1]: *** [Makefile:2: vendor] Error 128")
    lines = log("ERROR: cache is cold") + passing(50) + error + step + passing(3000)
    finding = diagnose(lines + log("make: *** [Makefile:1: all] Error 2"))
    assert (finding and finding.line) == (error[0].text if is_found else None)


def test_long_lines_fill_the_window_but_progress_bars_do_not():
    count = WINDOW_CHARS // LINE_CHARS + 1
    assert diagnose(raised("KeyError: 'a'") + log("tracker: " + "x" * LINE_CHARS) * count) is None
    assert diagnose(raised("KeyError: 'a'") + log("\rtracker: 1%" * LINE_CHARS) * count)


@pytest.mark.parametrize("text", ["step", "ERROR: x", "a.c:1:1: error: " + "x" * 400])
def test_the_rules_read_a_bounded_sample_with_both_ends_of_a_cascade(text):
    rows = read_window(log(*[text] * 2000))
    assert sum(max(len(row.body), ORDINARY_CHARS) for row in rows) <= 76_000
    assert (rows[0].position == 0, rows[-1].position) == (text != "step", 1999)


def test_error_words_in_the_names_of_tests_do_not_crowd_out_a_failure():
    noise = log(*(f"ok {n} a failed login logs an error " for n in range(2000)))
    finding = diagnose(noise + log("not ok 2001 sums") + noise + log("# fail 1"))
    assert finding.line == "not ok 2001 sums"


@pytest.mark.parametrize(
    "message",
    [
        "socketStartConnect: Connect to 10.0.0.5<4711> failed : Software caused connection abort",
        "ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress",
    ],
)
def test_nccl_has_more_ways_to_report_a_lost_peer(message):
    assert diagnose(raised(f"RuntimeError: {message}")).peer.in_job


@pytest.mark.parametrize("day", ["709", "1231"])
def test_nccls_notes_after_a_timeout_are_no_cause_in_any_month(day):
    said = (
        "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)",
        "[Rank 0]  failure detected by watchdog at work sequence id: 5",
        "Stack trace of the failed collective not found",
        "ProcessGroupNCCL preparing to dump debug info. Include stack trace: 1",
    )
    header = f"[rank0]:[E{day} 17:05:38.162814866 ProcessGroupNCCL.cpp:2271] "
    finding = diagnose(log(*(header + text for text in said)))
    assert (finding.position, finding.peer.in_job) == (0, True)


def test_a_rank_that_stops_for_anothers_failure_is_a_victim():
    assert diagnose(raised("RuntimeError: another rank reported a failure")).peer.in_job


def test_an_exporters_errors_at_exit_do_not_hide_a_crash():
    errors = log(*(f"ERROR otel: Failed to send batch {n}" for n in range(400)))
    assert diagnose(raised("KeyError: 'a'") + errors).line == "KeyError: 'a'"


def test_a_lost_peer_counts_even_if_the_program_caught_it_and_saved_its_files():
    caught = log(HEADER, '  File "a.py", line 3, in step', "OSError: Connection closed by peer")
    assert diagnose(caught + log(*(f"syncing file {n}" for n in range(12)))).peer.in_job


def test_a_traceback_that_was_logged_as_a_warning_yields_to_any_later_error():
    caught = log("WARNING faiss is unavailable") + raised("ModuleNotFoundError: faiss")
    assert diagnose(caught + log("CRITICAL vector 512 has 384 dimensions")).position == 5


def test_an_indented_traceback_is_read_to_its_root():
    link = log("", "The above exception was the direct cause of the following exception:", "")
    chain = raised("KeyError: 'a'") + link + raised("ConfigError: bad file")
    assert diagnose(log(*(f"    {line.text}" for line in chain))).line == "KeyError: 'a'"


def test_a_tag_that_ends_in_sh_is_no_shell():
    assert diagnose(log("commit-hash: 5980761", "publish: site")) is None


def test_the_first_compile_error_is_found_among_hundreds():
    errors = log(*(f"a.c:{n}:1: error: unknown type name 't{n}'" for n in range(1, 500)))
    assert diagnose(errors + log("make: *** [a.o] Error 1")).position == 0


def test_a_quotation_is_bounded_and_cannot_drive_a_terminal():
    line = diagnose(raised("ValueError: \x1b]0;title\x07a\x08\x9b\x1b[31mb" + "c" * 5000)).line
    assert line == "ValueError: ab".ljust(len(line), "c")
    assert QUOTED_CHARS - 5 < len(line) <= QUOTED_CHARS


def test_suspects_are_ranked_and_include_errors_that_the_program_survived():
    work = log(*(f"step {n} done" for n in range(9)))
    lines = log("ERROR cache is cold") + work + raised("KeyError: 'a'") + log("job failed")
    assert [each.line for each in find_suspects(lines, 1)] == ["KeyError: 'a'", lines[0].text]
    assert diagnose(lines[:10]) is None
    assert [each.line for each in find_suspects(lines[:10], 1)] == [lines[0].text]
    assert list(find_suspects(lines[:10], 143)) == []


def test_a_credential_is_masked_in_all_that_a_diagnosis_holds():
    url = "https://admin:hunter2@db.example/a"
    found = diagnose(raised(f"OSError: connection refused: {url}", code="f(password='hunter2')"))
    assert "hunter2" not in repr(found)


def test_a_vague_exception_is_quoted_but_a_vague_message_is_not():
    assert diagnose(log("ValueError: train failed")).line == "ValueError: train failed"
    assert diagnose(log("ERROR: train failed")) is None


def test_a_blank_line_is_never_quoted():
    assert diagnose(log("", "stack traceback:")) is None


def test_the_excerpt_keeps_the_frames_next_to_the_error():
    frames = [f'  File "a.py", line {n}, in f' for n in range(50)]
    python = diagnose(log(HEADER, *frames, "KeyError: 1")).excerpt
    assert (python[0], *python[-2:]) == (OMITTED, frames[-1], "KeyError: 1")
    frames = [f"\tat A.f(A.java:{n})" for n in range(50)]
    java = diagnose(log('Exception in thread "main" a.BError: x', *frames)).excerpt
    assert (java[1], java[-1]) == (frames[0], OMITTED)


@pytest.mark.parametrize(
    ("lines", "message", "line", "position"),
    [
        ([], "the licence expired on 1 May", "the licence expired on 1 May", None),
        (log("step 1"), "ValueError: no rows\n", "ValueError: no rows", None),
        ([], "step 1\nfatal: bad object HEAD\n", "fatal: bad object HEAD", None),
        (raised("KeyError: 'a'"), "    main()\nKeyError: 'a'\n", "KeyError: 'a'", 3),
        (raised("KeyError: 'a'"), "job failed with exit code 1", "KeyError: 'a'", 3),
    ],
)
def test_termination_message(lines, message, line, position):
    finding = diagnose(lines, message, 1)
    assert (finding.line, finding.position) == (line, position)


@pytest.mark.parametrize(
    "message",
    [
        '[{"key":"StartedAt","value":"x"}]',
        "step 1 ok\nstep 2 ok",
        "job failed",
        " \n",
        "step 1 done",
    ],
)
def test_a_termination_message_that_gives_no_reason(message):
    assert diagnose([], message, 1) is None


def signature(message, **options):
    return diagnose(raised(message, **options)).signature


@pytest.mark.parametrize(
    ("template", "one", "other"),
    [
        ("ValueError: loss is NaN at step {}", "7", "1840"),
        ("OSError: no file '/data/shard-{}.tar'", "0004", "0019"),
        ("RuntimeError: CUDA out of memory. Tried to allocate {}.", "260.00 MiB", "3.91 GiB"),
        (
            "KeyError: '{}'",
            "0f8fad5b-d9cb-469f-a165-70867728950e",
            "7c9e6679-7425-40de-944b-e07fc1f90ae7",
        ),
        ("OSError: cannot reach {}", "10.0.0.4:80", "[fd00::1a]:5432"),
        ("TypeError: <A object at {}> is no list", "0x7f3a1c2b", "0x55fc2ca4f1bb"),
        ("OSError: cannot read {}/x", "/tmp/tmpk2_abx9q", "/tmp/tmpzzyyxxww"),
        ("OSError: pod {} is gone", "train-brlt7", "train-qvzgg"),
        ("ValueError: stale since {}", "2026-01-01T10:00:00Z", "2027-11-21T23:59:01.5Z"),
        ("ValueError: bad shape {}", "(3, 4)", "(16, 3, 224)"),
    ],
)
def test_the_same_error_has_the_same_signature(template, one, other):
    assert signature(template.format(one)) == signature(template.format(other))


def test_a_rank_or_a_loggers_time_does_not_change_the_signature():
    prefixes = ("2026-01-01 10:00:00,1 ERROR ", "[rank3]: 2026-02-03 11:00:00,2 ERROR ")
    assert len({diagnose(log(prefix + "disk is full")).signature for prefix in prefixes}) == 1


def test_different_errors_have_different_signatures():
    messages = ("KeyError: 'a'", "KeyError: 'b'", "ValueError: 'a'")
    messages += ("OSError: HTTP 404", "OSError: HTTP 503")
    signatures = [signature(message) for message in messages]
    signatures += [signature("AssertionError", code=code) for code in ("assert a", "assert b")]
    assert len(set(signatures)) == len(signatures)


@pytest.mark.parametrize(
    ("message", "peer"),
    [
        (
            "RuntimeError: [gloo/pair.cc:553] Connection closed by peer [10.244.0.51]:25993.",
            Peer(True, False, address="10.244.0.51"),
        ),
        (
            "RuntimeError: [gloo/pair.cc:537] Read error [fd00::a:1]:9: Connection reset by peer",
            Peer(True, False, address="fd00::a:1"),
        ),
        ("RuntimeError: Timed out waiting 8000ms for recv operation to complete", Peer(True, True)),
        (
            "RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 2000 ms",
            Peer(True, True, rank=2),
        ),
        (
            "OSError: HTTPConnection(host='ps-0.job', port=80): Connection refused",
            Peer(False, False, host="ps-0.job"),
        ),
        ("RuntimeError: CUDA out of memory", None),
    ],
)
def test_peer(message, peer):
    assert diagnose(raised(message)).peer == peer


PIECES = [word.removeprefix("^") for each in FORMATS for word in each.keywords.split("|")] + [
    *(HEADER, "  + Exception Group " + HEADER, "  +-+--- 1 ---", "    | ", "KeyError: 1", "\r"),
    *("During handling of the above", "\tat a(b:1)", "Caused by: ", "ERROR ", "npm error ", "\n"),
    *('{"level":"error","error":', '{"level":[', "level=error msg=", "E   ", "\x1b[", "[rank0]: "),
    *(
        "stack traceback:",
        "--- FAIL: ",
        "Error in f() :",
        "Exception ignored ",
        "}",
        "\0",
        "\ud800",
    ),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=3).map("".join)


@settings(max_examples=200, deadline=None)
@given(st.lists(TEXTS, max_size=10), st.none() | TEXTS, st.sampled_from([None, 1, 137]))
def test_any_lines_give_a_bounded_finding_or_none(texts, message, exit_code):
    if finding := diagnose(log(*texts), message, exit_code):
        assert finding.line
        assert "\x1b" not in finding.line
        assert len(finding.excerpt) <= EXCERPT_LINES
