"""Finds the pods and owners that a purge's target or labels name. It changes nothing."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from afterpod.archive import layout
from afterpod.archive.maintain.purger import Selection, lines_of
from afterpod.archive.read import index
from afterpod.archive.read.file_reader import DamagedFileError
from afterpod.loglines import ID_PREFIX


class _OwnerFields(index.IndexedFields, gc=False):
    kind: str = ""
    container_id: str | None = None
    static_uid: str | None = None
    labels: dict[str, str] | None = None
    containers: list[dict[str, object]] = msgspec.field(default_factory=list)


_decode = msgspec.json.Decoder(_OwnerFields).decode


def select(
    root: Path,
    folder: str,
    target: str | None,
    has_labels: Callable[[dict[str, str] | None], bool] | None = None,
    name_part: str | None = None,
) -> Selection:
    """Collect the target's ids, since lines written before their pod was known have only those.

    Pods and Jobs with `name_part` in their names belong to the target.
    """
    target = target and target.lower()
    keys = {target} if target and not has_labels else set()
    found = Selection(folder, keys)

    def learn(record: _OwnerFields) -> None:
        own = index.keys_of(record)
        is_wanted = not target or target in own or not keys.isdisjoint(own)
        if name_part:
            names = record.pod, record.object and record.object.name
            is_wanted |= any(f"-{name_part}" in f"-{name}" for name in names)
        is_wanted &= not has_labels or (record.labels is not None and has_labels(record.labels))
        if record.kind == "job" and record.object and is_wanted:
            keys.add(record.object.uid or "")
        if record.pod and (record.uid in keys or (is_wanted and not record.object)):
            keys.update(filter(None, (record.uid, record.static_uid)))
            found.pod_names.add(record.pod)
            ids = [record.container_id, *(container.get("id") for container in record.containers)]
            found.container_ids.update(str(each)[:ID_PREFIX] for each in ids if each)

    for file in layout.files_in(root, folder, "events"):
        with contextlib.suppress(DamagedFileError, OSError):  # the purge reports it
            for line in lines_of(file):
                with contextlib.suppress(ValueError):
                    learn(_decode(line))
    return found
