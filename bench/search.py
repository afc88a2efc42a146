"""Times searching and printing 1,000,000 compressed lines, beside zgrep and `zcat | jq`.

    python bench/search.py [FOLDER]

It needs GNU time and jq. With a FOLDER, the archive is built there once and kept.
"""

import compileall
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

import afterpod
import lookup

MINUTES = 20
ROUNDS = 3
PATTERNS = [
    "STEP=4242 LOSS",
    "out of memory|segmentation fault|step=4242 loss",
    "loss=0.12",
    "step=[0-9]{5} loss=0.[0-9]{6} lr=1.00",
]


def compare(work, ours, theirs):
    """Alternate the two, so that a busy machine slows both."""
    runs = [(lookup.run_once(ours), lookup.run_once(["sh", "-c", theirs])) for _ in range(ROUNDS)]
    (_, cpu, peak, lines), (_, their_cpu, _, their_lines) = (
        map(statistics.median, zip(*side, strict=True)) for side in zip(*runs, strict=True)
    )
    assert lines == their_lines, (work, lines, their_lines)
    ratio = their_cpu / cpu
    print(
        f"| {work} | {lines:,} | {cpu:.2f} | {their_cpu:.2f} | {ratio:.1f} | {peak:.0f} |",
        flush=True,
    )


def main(root):
    compileall.compile_dir(Path(afterpod.__file__).parent, quiet=1)  # as pip does
    if not root.exists():
        lookup.build(root, MINUTES)
        lookup.compress(root)
    files = shlex.join(map(str, sorted(root.glob(f"{lookup.NAMESPACE}/*.logs.jsonl.gz"))))
    logs = [*lookup.AFTERPOD, "logs", "-n", lookup.NAMESPACE, "--archive", root]
    print("| Work | Lines printed | CPU s | The peer's | Ratio | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for pattern in PATTERNS:
        zgrep = f"zgrep -hiE {shlex.quote(pattern)} {files}"
        work = f"`logs -i --grep '{pattern}'`, beside `zgrep -iE`".replace("|", "\\|")
        compare(work, [*logs, "-i", "--grep", pattern], zgrep)
    compare("`logs`, beside `zcat \\| jq -r .message`", logs, f"zcat {files} | jq -r .message")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary, "search"))
