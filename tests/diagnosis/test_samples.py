"""The diagnosis of real programs' failures.

Each file in samples/ holds trimmed logs of programs that were made to fail, except
composed*.txt, whose logs imitate their tools' formats. Lines of CI runners, Airflow and NumPy's
import banner are imitated wherever they appear. The expectations are model-labelled.

A sample begins with `=== NAME exit=CODE quotes=TEXT`, without `quotes` if the log does not say
why. Each line then has its milliseconds, `o` or `e` for its stream, and its text, in which
␛ and ␍ stand for ESC and CR.
"""

import re
from pathlib import Path

import pytest

from afterpod.diagnosis.engine import EXCERPT_LINES, diagnose
from afterpod.diagnosis.rules import RULES, rules_that_fit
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


@pytest.mark.parametrize(("lines", "exit_code", "quotes"), list(samples()))
def test_sample(lines, exit_code, quotes):
    finding = diagnose(lines, exit_code=exit_code)
    if not quotes:
        assert finding is None
        return
    assert quotes in finding.line
    assert finding.time == lines[finding.position].time
    assert len(finding.excerpt) <= EXCERPT_LINES
    assert any(finding.line[:100] in shown for shown in finding.excerpt)


def test_no_rules_keywords_hide_a_row_that_its_pattern_matches():
    rows = {row.body: row.shape for each in samples() for row in read_window(each.values[0])}
    hidden = [
        (rule.keywords, body)
        for body, shape in rows.items()
        for rule in RULES
        if rule.pattern.match(body) and rule not in rules_that_fit(shape)
    ]
    assert hidden == []
