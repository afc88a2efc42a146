from dataclasses import dataclass
from pathlib import Path

from afterpod.settings import setting


@dataclass(frozen=True)
class SecuritySettings:
    shared_key_file: Path | None = setting(None, "The Forward shared key.", "FILE", Path)
