"""Imports the log files, once the objects have said which pods there are."""

import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import PurePosixPath

from msgspec.structs import replace

from afterpod.archive.write.batch import Batch
from afterpod.archive.write.committer import Committer
from afterpod.forward.container_names import unplaced
from afterpod.history.pod_history import History
from afterpod.loglines import Origin, as_text
from afterpod.records import OTHER
from afterpod.sources.imports import bundle_layouts, cluster_dump, saved_logs, text_logs
from afterpod.sources.imports.bundle_layouts import BundleLogName, Stamps
from afterpod.sources.imports.import_result import ImportResult
from afterpod.sources.imports.input_formats import FileType, Input
from afterpod.sources.imports.overlaps import POSITIONS
from afterpod.sources.imports.pod_snapshots import PodSnapshots, SnapshotRun

# What `kubectl logs --prefix` puts before each line.
_PREFIX = re.compile(rb"\[pod/([a-z0-9.-]{1,253})/([a-z0-9-]{1,63})\] ")


class LogImporter:
    def __init__(
        self,
        committer: Committer,
        history: History,
        namespaces: tuple[str, ...],
        snapshots: PodSnapshots,
        result: ImportResult,
    ) -> None:
        self._committer, self._history, self._namespaces = committer, history, namespaces
        self._snapshots, self._result = snapshots, result
        self._imported = committer.writer.positions(POSITIONS)

    async def node_log(self, each: Input, file_format: FileType, lines: Iterator[bytes]) -> None:
        """Import a file in the CRI's or Docker's format."""
        self._result.usable_files += 1
        if not (origin := self._in_scope(self._origin_of_node_log(each))):
            return
        if not origin.pod:
            self._result.notes.append(
                f"{each.name}: its path names no pod, as NAMESPACE_POD_UID/CONTAINER/0.log would, "
                "so its lines are under _other"
            )
        redact = self._history.policy.redact
        await self._submit(saved_logs.batches(origin, file_format, lines, self._imported, redact))

    async def plain_log(self, each: Input, lines: Iterator[bytes]) -> None:
        """Import the output of `kubectl logs`. Only --prefix or the file's name gives its pod."""
        self._result.usable_files += 1
        inside: list[bytes] = []
        by_name = {(_pod_name_of(each), ""): inside}
        for line in lines:
            if prefix := _PREFIX.match(line):
                inside = by_name.setdefault((prefix[1].decode(), prefix[2].decode()), [])
                line = line[prefix.end() :]
            inside.append(line)
        for (stem, container), inside in filter(itemgetter(1), by_name.items()):
            pod = stem.removesuffix("-previous") or stem
            namespace = self._snapshots.only_namespace(pod) or (self._namespaces or [OTHER])[0]
            snapshot = self._snapshots.nearest(namespace, pod, each.place)
            if not container and snapshot and len(snapshot.containers) == 1:
                container = snapshot.containers[0]
            is_previous = pod != stem and snapshot is not None
            name = BundleLogName(
                namespace, pod if is_previous else stem, container, is_previous, Stamps.OPTIONAL
            )
            await self._text_log(each, name, inside)
            self._result.plain_logs.add(name.pod)

    async def dump(self, each: Input, lines: Iterator[bytes]) -> None:
        """Import the logs between the markers of `kubectl cluster-info dump`."""
        self._result.usable_files += 1
        for name, inside, is_whole in cluster_dump.sections(lines):
            await self._text_log(each, name, inside)
            if not is_whole:
                self._result.errors.append(
                    f"{each.name}: cut short in the log of {_title(name)}, which has no END marker"
                )

    async def bundle_log(self, each: Input, name: BundleLogName, lines: Iterator[bytes]) -> None:
        """Import a file that holds one container's output and nothing else."""
        self._result.usable_files += 1
        inside = list(lines)
        if meant := self._interpreted(each, name):
            await self._text_log(each, meant, inside)
        elif self._in_scope(self._origin(name, self._run(each, name))):
            self._no_log(f"pod {name.namespace}/{name.pod}", as_text(b"".join(inside[:1])).strip())

    def is_previous(self, each: Input, name: BundleLogName) -> bool:
        meant = self._interpreted(each, name)
        return bool(meant and meant.is_previous)

    def collector_log_name(self, each: Input) -> BundleLogName | None:
        """Recognise COLLECTOR/POD.log and COLLECTOR/POD/CONTAINER.log in a troubleshoot bundle.

        They name no namespace. Later versions keep them only as links to the full path.
        """
        path = PurePosixPath(each.place)
        if not each.is_extra or path.suffix != ".log":
            return None
        stem = path.stem.removesuffix("-previous")
        for pod, container in ((path.parent.name, stem), (stem, None)):
            namespace = self._snapshots.only_namespace(pod)
            snapshot = self._snapshots.nearest(namespace, pod, each.place) if namespace else None
            names = snapshot.containers if snapshot else []
            if namespace and (container in names or (not container and len(names) == 1)):
                suffixed = (container or names[0]) + path.stem.removeprefix(stem)
                return BundleLogName(namespace, pod, suffixed, False, Stamps.OPTIONAL)
        return None

    def _interpreted(self, each: Input, name: BundleLogName) -> BundleLogName | None:
        snapshot = self._snapshots.nearest(name.namespace, name.pod, each.place)
        return bundle_layouts.without_suffix(name, snapshot.containers if snapshot else ())

    def _run(self, each: Input, name: BundleLogName) -> SnapshotRun:
        if snapshot := self._snapshots.nearest(name.namespace, name.pod, each.place):
            return snapshot.run_of(name, each.modified)
        return SnapshotRun(None, None, each.modified, not name.is_previous)

    @staticmethod
    def _origin(name: BundleLogName, run: SnapshotRun) -> Origin:
        container, restart = name.container or None, run.restart
        return Origin(name.namespace, name.pod, run.uid, container=container, restart=restart)

    async def _text_log(self, each: Input, name: BundleLogName, lines: list[bytes]) -> None:
        run = self._run(each, name)
        if not lines or not (origin := self._in_scope(self._origin(name, run))):
            return
        if reason := text_logs.reason_for_no_log(lines):
            self._no_log(_title(name), reason)
            return
        if not run.uid:
            self._result.notes.append(
                f"{each.name}: no file of this import has the status of pod "
                f"{name.namespace}/{name.pod}, so its lines have no uid or restart count"
            )
        redact = self._history.policy.redact

        def on_doubt(verb: str, count: int) -> None:
            self._result.notes.append(
                f"{each.name}: {verb} {count:,} line(s) of {_title(name)} that an earlier import "
                "also had: with no times, nothing shows whether they were printed once or twice"
            )

        await self._submit(
            text_logs.batches(origin, run, name.stamps, lines, self._imported, redact, on_doubt)
        )

    def _no_log(self, title: str, reason: str) -> None:
        self._result.notes.append(f"no log was saved for {title}: {reason}")

    def _origin_of_node_log(self, each: Input) -> Origin:
        if rotated := bundle_layouts.origin_of_rotated(each.place):
            snapshot = self._snapshots.nearest(rotated.namespace, rotated.pod or "", each.place)
            return replace(rotated, uid=snapshot.uid if snapshot else None)
        return saved_logs.origin_of_file(each.places) or unplaced(
            each.name.encode(errors="backslashreplace").decode()
        )

    def _in_scope(self, named: Origin) -> Origin | None:
        """Add what is known of the pod, or return None if -n or -l excludes it."""
        origin = replace(named, cluster=self._history.policy.cluster)
        origin = self._history.identities.complete(origin) or origin
        pod = self._history.identities.by_uid.get(origin.uid or "")
        if self._namespaces and origin.namespace not in self._namespaces:
            return None
        return None if self._history.policy.selector and (not pod or pod.ignored) else origin

    async def _submit(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            await self._committer.room()
            self._committer.submit(batch)
            self._imported |= {key: value for key, value in batch.positions.items() if value}
            self._result.added["log"] += sum(each.records for each in batch.encoded)


def _title(name: BundleLogName) -> str:
    pod = f"pod {name.namespace}/{name.pod}"
    return f"container {name.container} of {pod}" if name.container else pod


def _pod_name_of(each: Input) -> str:
    """Make a pod's name of the file's: `Train 2.log.gz` gives `train-2`."""
    stem = re.sub(r"(?:\.(?:log|txt|out|gz))+\Z", "", PurePosixPath(each.name).name.lower())
    return re.sub(r"[^a-z0-9.]+", "-", stem).strip("-.")[:253] or "log"
