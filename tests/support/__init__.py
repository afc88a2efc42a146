"""What the tests share: paths, the afterpod command, the cluster and real Fluent."""

from pathlib import Path

REPO = Path(__file__).parents[2]
RECORDINGS = REPO / "tests" / "recordings"

# 517 bytes of YAML that stand for ten billion values.
ALIASES = "apiVersion: v1\nkind: List\na0: &a0 [1,1,1,1,1,1,1,1,1,1]\n"
ALIASES += "".join(f"a{n}: &a{n} [{','.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 10))
ALIASES += "items: *a9\n"
