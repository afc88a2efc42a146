"""The settings for writing an archive, and its retention limits."""

import grp
import re
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

from afterpod.archive.layout import HIDDEN, WRITER_NAME
from afterpod.archive.write.seen_chunks import KEY_BYTES, REMEMBERED_CHUNKS
from afterpod.runtime.settings import duration, regular_expression, setting, size

IMPORT_WRITER = "import"
LARGEST_FILE_BYTES = 64 << 20
# Whole files expire, so a budget must hold a good number of them.
FILES_PER_BUDGET = 20
SMALLEST_BUDGET = 4 << 20


def _writer_name(text: str) -> str:
    if not WRITER_NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a name of lower-case letters, digits and dashes")
    return text


def writer_of_node(node: str) -> str:
    """Name a node's writer. A name that is reserved or had to be changed gets a hash added."""
    name = re.sub(r"[^a-z0-9-]", "-", node.lower())[:80]
    is_usable = name == node and name not in ("main", IMPORT_WRITER, "demo")
    return name if is_usable else f"{name}-{blake2b(node.encode(), digest_size=4).hexdigest()}"


def _group(text: str) -> int:
    try:
        return int(text) if text.isdecimal() else grp.getgrnam(text).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {text!r}") from None


def _pattern(text: str) -> re.Pattern[str]:
    pattern = regular_expression(text)
    if pattern.match(""):
        raise ValueError(f"{text!r} matches empty text, so it would match everywhere")
    return pattern


def _budget(text: str) -> int:
    if 0 < (budget := size(text)) < SMALLEST_BUDGET:
        raise ValueError(f"{text!r} is too small: give at least 4Mi, or 0 for no limit")
    return budget


@dataclass(frozen=True)
class WriterSettings:
    archive: Path = setting(Path("archive"), "The archive's folder.", "DIR", Path)
    writer: str = setting("main", "This writer's name in file names.", "NAME", _writer_name)
    state_dir: Path | None = setting(None, "Keep the state here, not in the archive.", "DIR", Path)
    group: int | None = setting(None, "The group that may read new folders.", "GROUP", _group)
    redact: tuple[re.Pattern[str], ...] = setting(
        (), "Replace what this regular expression matches in log text.", "PATTERN", _pattern
    )

    @property
    def state_folder(self) -> Path:
        return (self.state_dir or self.archive / HIDDEN / "state") / self.writer


@dataclass(frozen=True)
class RetentionSettings:
    max_age: float = setting(
        90 * 86400.0, "Delete older files; 0 keeps them. [default: 90d]", "AGE", duration
    )
    max_size: int = setting(
        20 << 30, "Size limit for this writer's files; 0 for none. [default: 20Gi]", "SIZE", _budget
    )
    min_free: int | None = setting(
        None,
        "Disk space to leave free; 0 for none. [default: 1Gi, or 5% of a small disk]",
        "SIZE",
        size,
    )
    plain_days: int = setting(2, "Days of logs left uncompressed, today included.", "N", int)
    expire_absent_writers: bool = setting(
        False, "Apply --max-age and --min-free to the files of writers that are not running, too."
    )

    @property
    def file_bytes(self) -> int:
        return min(self.max_size // FILES_PER_BUDGET or LARGEST_FILE_BYTES, LARGEST_FILE_BYTES)

    @property
    def remembered_chunks(self) -> int:
        """How many chunk ids fit in 5% of --max-size. In SQLite each takes twice its size."""
        return min(self.max_size // (40 * KEY_BYTES) or REMEMBERED_CHUNKS, REMEMBERED_CHUNKS)
