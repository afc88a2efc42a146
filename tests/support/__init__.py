"""What the tests share: paths, the afterpod command, the cluster and real Fluent."""

from pathlib import Path

REPO = Path(__file__).parents[2]
RECORDINGS = REPO / "tests" / "recordings"
