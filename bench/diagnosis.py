"""Times the diagnosis of one full window: ordinary logs, and lines made to slow its patterns.

Each log is also timed at a quarter of the window, so a ratio near 4 shows linear time. Times are
CPU milliseconds, the best of three.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from afterpod.diagnosis.engine import diagnose
from afterpod.diagnosis.formats.table import FORMATS
from afterpod.diagnosis.sampling import LINE_CHARS, MATCHED_CHARS, WINDOW_CHARS, WINDOW_LINES
from afterpod.diagnosis.window import LogLine
from afterpod.runtime import times

HEADER = "Traceback (most recent call last):"
TRACEBACK = [HEADER, '  File "/app/train.py", line 9, in <module>', "KeyError: 'label'"]
FIRST_USE = f"""
import time, msgspec, afterpod.runtime.times
start = time.process_time()
from afterpod.diagnosis.engine import diagnose
from afterpod.diagnosis.window import LogLine
assert diagnose([LogLine(text) for text in {["step 1 loss 0.3", *TRACEBACK]}])
print((time.process_time() - start) * 1000)
"""
FILLERS = ("a", "A", "1", " ", ":", ".", "[", "/", "a.", "a: ", "1 ", "a-", '\\"', "\x1b]", "a\r")
REPEATED = (
    [HEADER],
    [*TRACEBACK, "", "During handling of the above exception, another exception occurred:", ""],
    [*TRACEBACK, "step 1 done"],
    ["ERROR row 1 is bad", "row 2 stored"],
    ["Caused by: a.BError: x", "\tat a.B(B.java:1)"],
    ["    --- FAIL: TestA"],
    ["a.c:1:1: error: x", "make: *** [a] Error 1", "cc a.c"],
    ["  ValueError: x"],
)

Log = Callable[[int], list[str]]


def ordinary() -> Iterator[tuple[str, Log]]:
    def ending(line: str) -> Log:
        return lambda count: [line.replace("#", str(n)) for n in range(count - 3)] + TRACEBACK

    yield "plain lines", ending("step # loss 0.# lr 0.001 tokens/s #")
    yield "logger lines", ending("2026-01-01 10:00:00,# INFO train: step # loss 0.#")
    yield "lines with error words", ending("partition #: # rows, 0 failed")
    yield "JSON lines", ending('{"level": "info", "message": "row stored", "row": #}')


def hostile() -> Iterator[tuple[str, Log]]:
    keywords = sorted(
        {word.removeprefix("^") for each in FORMATS for word in each.keywords.split("|")}
    )

    def filled(start: str, filler: str, width: int) -> Log:
        def lines(count: int) -> list[str]:
            pick = random.Random(0).choice
            count = count * min(WINDOW_CHARS // width, WINDOW_LINES) // WINDOW_LINES
            ends = (f" {pick(keywords)} {pick(keywords)} failed /s" for _ in range(count))
            return [(start + filler * width)[: width - len(end)] + end for end in ends]

        return lines

    for filler in FILLERS:
        for start in ("", "ERROR gloo nccl worker ", 'level=error msg="'):
            yield f"{start + filler!r}...", filled(start, filler, MATCHED_CHARS)
        yield f"{filler!r}... in long lines", filled('{"a":', filler, LINE_CHARS)
    for block in REPEATED:
        yield f"{block[-1][:30]!r} repeated", lambda count, block=block: (block * count)[:count]


def milliseconds(texts: list[str], tries: int) -> float:
    lines = [LogLine(text, times.to_text(n * 10**6), "stderr") for n, text in enumerate(texts)]
    best = float("inf")
    for _ in range(tries):
        start = time.process_time()
        diagnose(lines, exit_code=1)
        best = min(best, time.process_time() - start)
    return best * 1000


def report(name: str, log: Log) -> None:
    full, quarter = milliseconds(log(WINDOW_LINES), 3), milliseconds(log(WINDOW_LINES // 4), 3)
    print(f"{name:44} {full:7.1f} ms  {full / quarter:4.1f} times a quarter's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--slowest", type=int, default=5, help="how many hostile logs to show")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:  # an installed package has its bytecode
        cached = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", FIRST_USE]
        first = min(float(subprocess.check_output(command, env=cached)) for _ in range(4))
    print(f"{'import and first use':44} {first:7.1f} ms")
    for name, log in ordinary():
        report(name, log)
    logs = sorted(hostile(), key=lambda named: -milliseconds(named[1](WINDOW_LINES // 2), 1))
    print(f"The slowest of {len(logs)} hostile logs:")
    for name, log in logs[: arguments.slowest]:
        report(name, log)


if __name__ == "__main__":
    main()
