from dataclasses import dataclass
from pathlib import Path

from afterpod.settings import setting


@dataclass(frozen=True)
class NodeLogSettings:
    node_logs: Path | None = setting(None, "Read container logs from here.", "DIR", Path)
