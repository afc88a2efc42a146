"""Scores the diagnosis on LogChunks: how often its line lies in the chunk that was marked.

LogChunks holds about 800 logs of failed Travis CI builds, in which Carolin Brandt, Annibale
Panichella, Andy Zaidman and Moritz Beller marked the lines that explain the failure (MSR 2020).
It is in the `tool` folder of https://github.com/lacinoire/master-thesis at 647916a.

The rules are developed on the files whose names begin with a to l. The rest are the test set:
do not look at their logs, or the figure means nothing.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from afterpod.diagnosis.engine import diagnose
from afterpod.diagnosis.window import LogLine

# XML forbids these, so the chunks lose the ESC of each colour code.
CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]|&#x[01]?[0-9A-Fa-f];")
COLOURS_AND_SPACE = re.compile(r"\[[\d;]*[mK]|[\x00-\x20]")


def examples(tool: Path, part: str) -> Iterator[tuple[Path, str]]:
    """Yield each log of the development or the test set, with its marked chunk."""
    for file in sorted((tool / "example-sets/BuildFailureReason").glob("*/*.xml")):
        if (file.name[0].lower() <= "l") == (part == "development"):
            root = ElementTree.fromstring(CONTROLS.sub("", file.read_text("utf-8-sig")))
            for example in root.iter("ExampleDataOfString"):
                log = tool / "samples" / example.findtext("InputPath", "")
                yield log, example.findtext("Output", "")


def read_lines(log: Path) -> list[LogLine]:
    return [LogLine(text) for text in log.read_bytes().decode(errors="replace").split("\n")]


def lies_in(line: str, chunk: str) -> bool:
    """Whether the chunk holds the whole line, apart from colours and white space."""
    bare = COLOURS_AND_SPACE.sub("", line)
    return bool(bare) and bare in COLOURS_AND_SPACE.sub("", chunk)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tool", type=Path, help="the data's `tool` folder")
    parser.add_argument("--set", choices=("development", "test"), default="development")
    arguments = parser.parse_args()
    counts = {"in the chunk": 0, "elsewhere": 0, "no diagnosis": 0}
    for log, chunk in examples(arguments.tool, arguments.set):
        finding = diagnose(read_lines(log), exit_code=1)
        if finding is None:
            counts["no diagnosis"] += 1
        else:
            counts["in the chunk" if lies_in(finding.line, chunk) else "elsewhere"] += 1
    if not (total := sum(counts.values())):
        parser.error(f"{arguments.tool} holds no example-sets/BuildFailureReason/*/*.xml")
    print(f"{total} logs in the {arguments.set} set")
    for outcome, count in counts.items():
        print(f"{outcome:>14}: {count:4} ({count / total:.1%})")


if __name__ == "__main__":
    main()
