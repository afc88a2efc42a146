"""The diagnosis of real programs' failures.

Each file in samples/ holds trimmed logs of programs that were made to fail, except
composed*.txt, whose logs imitate their tools' formats. Lines of CI runners, Airflow and NumPy's
import banner are imitated wherever they appear. The expectations are model-labelled.

A sample begins with `=== NAME exit=CODE quotes=TEXT`, without `quotes` if the log does not say
why. Each line then has its milliseconds, `o` or `e` for its stream, and its text, in which
␛ and ␍ stand for ESC and CR.
"""

import re
from itertools import pairwise, starmap
from pathlib import Path

import pytest

from afterpod.diagnosis import ranking
from afterpod.diagnosis.engine import EXCERPT_LINES, diagnose, rank_candidates
from afterpod.diagnosis.formats.table import FORMATS, format_of
from afterpod.diagnosis.lazy_pattern import LazyPattern
from afterpod.diagnosis.window import LogLine, read_window
from afterpod.runtime import times

SAMPLE = re.compile(r"^=== (\S+) exit=(\d+)(?: quotes=(.*))?\n((?:\d.*\n)+)", re.MULTILINE)
STREAMS = {"o": "stdout", "e": "stderr"}


def log_line(written):
    milliseconds, stream, text = f"{written} ".split(" ", 2)
    text = text[:-1].replace("␛", "\x1b").replace("␍", "\r")
    return LogLine(text, times.to_text(int(milliseconds) * 10**6), STREAMS[stream])


def samples():
    for file in sorted(Path(__file__).with_name("samples").glob("*.txt")):
        for name, code, quotes, body in SAMPLE.findall(file.read_text("utf-8")):
            lines = [log_line(written) for written in body[:-1].split("\n")]
            yield pytest.param(lines, int(code), quotes, id=name)


def reason(winner, other):
    """The criterion by which one candidate beats another."""
    criteria = ranking.CRITERIA.items()
    return next((name for name, score in criteria if score(winner) != score(other)), "tie")


def explanation(lines, exit_code):
    """Each candidate, best first, with the criterion by which it beat the next."""
    ranked = rank_candidates(read_window(lines), exit_code)
    reasons = [*starmap(reason, pairwise(ranked)), "last"]
    return "\n".join(
        f"{f.error.quoted.text}\n    {why}" for f, why in zip(ranked, reasons, strict=False)
    )


@pytest.mark.parametrize(("lines", "exit_code", "quotes"), list(samples()))
def test_sample(lines, exit_code, quotes):
    finding = diagnose(lines, exit_code=exit_code)
    if not quotes:
        assert finding is None, explanation(lines, exit_code)
        return
    assert quotes in (finding.line if finding else ""), explanation(lines, exit_code)
    assert finding.time == lines[finding.position].time
    assert len(finding.excerpt) <= EXCERPT_LINES
    assert any(finding.line[:100] in shown for shown in finding.excerpt)


@pytest.fixture(scope="module")
def rankings():
    """The candidates of each sample that has a diagnosis, best first."""
    ranked = (rank_candidates(read_window(each.values[0]), each.values[1]) for each in samples())
    return [found for found in ranked if found and ranking.is_eligible(found[0])]


def test_every_format_wins_on_a_sample(rankings):
    winners = {format_of(row) for ranked in rankings for row in ranked[0].error.rows}
    assert [each.pattern for each in FORMATS if each not in winners] == []


def test_every_criterion_decides_a_sample(rankings):
    reasons = {reason(*ranked[:2]) for ranked in rankings if len(ranked) > 1}
    assert set(ranking.CRITERIA) - reasons == set()


def test_no_formats_keywords_hide_a_row_that_its_pattern_matches():
    rows = {row.body: row for each in samples() for row in read_window(each.values[0])}
    patterns = [(each, LazyPattern(each.pattern)) for each in FORMATS]
    for body, row in rows.items():
        assert format_of(row) == next((each for each, p in patterns if p.match(body)), None), body
