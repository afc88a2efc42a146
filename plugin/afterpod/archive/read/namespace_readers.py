"""The files that say whose readers may read a namespace once it is deleted.

They are not records, which any sender could forge.
"""

from pathlib import Path

import msgspec

FOLDER = ".readers"


class Readers(msgspec.Struct, frozen=True):
    """What one namespace said in `afterpod/readers-from`. A name can be used by several in turn."""

    uid: str
    created: str
    readers_from: str
    readers_uid: str | None  # None if there was no such namespace, which grants nothing
    deleted: str | None = None  # or, if that was missed, when it was last known to exist


def path_of(root: Path, namespace: str) -> Path:
    return root / FOLDER / f"{namespace}.json"


def load(root: Path, namespace: str) -> list[Readers]:
    """Give them oldest first. Raises OSError or ValueError."""
    try:
        return msgspec.json.decode(path_of(root, namespace).read_bytes(), type=list[Readers])
    except FileNotFoundError:
        return []
