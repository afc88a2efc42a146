"""Finds log files as they appear, holds them, and records what happens to them.

An inotify event only says which folder to list. The order of files always comes from the listing,
so a restart, a queue overflow and a frozen process need no special handling.
"""

import asyncio
import contextlib
import errno
import os
import select
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from afterpod.forward.container_names import origin_of_path
from afterpod.loglines import Origin
from afterpod.runtime import metrics
from afterpod.runtime.errors import AfterpodError
from afterpod.sources.node import docker_logs
from afterpod.sources.node.container_run import NOTHING, OLDEST_OF, ContainerRun, Segment
from afterpod.sources.node.hold_folder import HoldFolder
from afterpod.sources.node.log_files import Listed, LogName, log_name, open_snapshot, subfolders

PART = "the watch of the node's logs"

# From <sys/inotify.h>.
IN_MODIFY = 0x2
IN_CLOSE_WRITE = 0x8
IN_OPEN = 0x20
IN_MOVED_FROM = 0x40
IN_MOVED_TO = 0x80
IN_CREATE = 0x100
IN_DELETE = 0x200
IN_Q_OVERFLOW = 0x4000
IN_IGNORED = 0x8000
IN_ONLYDIR = 0x0100_0000
IN_DONT_FOLLOW = 0x0200_0000
IN_ISDIR = 0x4000_0000
IN_ONESHOT = 0x8000_0000

# A runtime that stops takes longer than this to start and reopen its files.
PROMPT_SECONDS = 1

_FOLDER_EVENTS = IN_CREATE | IN_DELETE | IN_MOVED_FROM | IN_MOVED_TO | IN_ONLYDIR
# Watching OPEN also keeps the kernel from merging two closes into one event.
_FILE_EVENTS = IN_OPEN | IN_CLOSE_WRITE


class Inotify:
    """An asyncio wrapper for inotify. The library is imported late, since it needs Linux."""

    def __init__(self) -> None:
        from inotify_simple import INotify

        try:
            self._inotify = INotify()
        except OSError as error:
            raise AfterpodError(
                f"cannot use inotify ({error.strerror}): see sysctl fs.inotify.max_user_instances"
            ) from None
        self._poll = select.poll()
        self._poll.register(self._inotify, select.POLLIN)

    def watch(self, path: str | Path, events: int) -> int:
        return int(self._inotify.add_watch(os.fspath(path), events))

    def unwatch(self, watch: int) -> None:
        with contextlib.suppress(OSError):  # the kernel removed it with its file
            self._inotify.rm_watch(watch)

    def has_events(self) -> bool:
        return bool(self._poll.poll(0))

    def take_events(self) -> list[tuple[int, int, str]]:
        """Return each pending event's watch, mask and, for a folder's watch, file name."""
        return [(event.wd, event.mask, event.name) for event in self._inotify.read(timeout=0)]

    async def wait(self) -> None:
        loop, has_events = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._inotify, has_events.set)
        try:
            await has_events.wait()
        finally:
            loop.remove_reader(self._inotify)


class FileWatcher:
    def __init__(
        self, pods: Path, docker: Path, hold: HoldFolder, wants: Callable[[Origin], bool]
    ) -> None:
        self.hold = hold
        self.folders: dict[str, dict[int, ContainerRun]] = {}  # by container folder, then restart
        self.changed: Callable[[ContainerRun], None] = lambda _: None
        self.needs_rescan = True
        self.pods, self._docker, self._wants = pods, docker, wants
        self.events = Inotify()
        self._watched_folders: dict[int, str] = {}
        self._watched_files: dict[int, tuple[ContainerRun, Segment]] = {}
        self._watched_docker: dict[int, ContainerRun] = {}
        self._watches: dict[Segment, int] = {}
        self._started = time.time()

    def runs(self) -> Iterator[ContainerRun]:
        return (run for runs in list(self.folders.values()) for run in list(runs.values()))

    def run_of(self, folder: str, restart: int) -> ContainerRun | None:
        """Get or create a run. Return None if the folder is not a container's."""
        if restart not in self.folders.get(folder, ()):
            if not (origin := origin_of_path(f"{folder}/{restart}.log")):
                return None
            self.folders.setdefault(folder, {})[restart] = ContainerRun(folder, origin)
        return self.folders[folder][restart]

    def live_path(self, run: ContainerRun) -> Path:
        """Return the path that the runtime writes to."""
        if run.docker_id:
            return docker_logs.live_path(self._docker, run.docker_id)
        return self.pods / run.name

    def adopt_held(self) -> None:
        """Take over the files that earlier processes left in the hold folder."""
        for folder, restart, segment in self.hold.existing_links():
            run = self.run_of(folder, restart)
            if run and segment.file and not run.segment_of(segment.file):
                run.segments.append(segment)
                self._watch_file(run, segment)
            elif segment.file:  # a duplicate link, removed when the run is pruned
                segment.file.close()

    def rescan(self) -> None:
        self.needs_rescan = False
        self.scan({*self._watch_tree(""), *self.folders})
        if not self.needs_rescan:
            metrics.working(PART)

    def process_events(self) -> None:
        """Apply all pending inotify events."""
        touched: set[str] = set()
        for watch, mask, name in self.events.take_events():
            if mask & IN_Q_OVERFLOW:
                self._on_overflow()
                touched |= {*self._watch_tree(""), *self.folders}
            elif watch in self._watched_files:
                self._file_event(*self._watched_files[watch], mask)
            elif watch in self._watched_folders:
                touched.update(self._folder_event(watch, mask, name))
            elif watch in self._watched_docker:
                touched.update(self._docker_event(watch, mask, name))
        self.scan(touched)

    def _close_segment(self, segment: Segment) -> None:
        if (watch := self._watches.pop(segment, None)) and self._watched_files.pop(watch, None):
            self.events.unwatch(watch)
        if segment.file:
            segment.file.close()
        segment.file = segment.link = None

    def release(self, segment: Segment) -> None:
        if segment.link:
            self.hold.unlink(segment.link)
        self._close_segment(segment)

    def drop(self, run: ContainerRun, segment: Segment) -> None:
        """Release a segment unread. It is opened again if kubelet still has a compressed copy."""
        segment.history.fingerprint, segment.history.was_dropped = segment.fingerprint, True
        self.release(segment)
        self.scan({run.folder})

    def forget_released(self) -> None:
        """While waiting for the archive, close the files that the active process has released."""
        for run in self.runs():
            released = [s for s in run.segments[:-1] if s.is_released and not s.is_listed]
            for segment in released:
                self._close_segment(segment)
                run.segments.remove(segment)
            if run.unlisted_at and run.segments and all(s.is_released for s in run.segments):
                self.forget(run)

    def forget(self, run: ContainerRun) -> None:
        for segment in run.segments:
            self._close_segment(segment)
        for watch in [watch for watch, its in self._watched_docker.items() if its is run]:
            del self._watched_docker[watch]
            self.events.unwatch(watch)
        del self.folders[run.folder][run.restart]
        if not self.folders[run.folder]:
            del self.folders[run.folder]

    def _on_overflow(self) -> None:
        metrics.warn("inotify", "the inotify queue overflowed: rescanning all log folders")
        for run, segment in self._watched_files.values():
            run.is_followed = segment.history.closing.observed = False
            self._look_for_writer(segment)

    def _watch_tree(self, folder: str) -> Iterator[str]:
        """Watch a folder and its subfolders, and yield the containers' folders."""
        depth = len(Path(folder).parts)
        if depth == 2 and folder not in self.folders:  # an earlier process may have wanted it
            origin = origin_of_path(f"{folder}/0.log")
            if not origin or not self._wants(origin):
                return
        try:
            events = _FOLDER_EVENTS | (IN_DONT_FOLLOW if depth else 0)
            self._watched_folders[self.events.watch(self.pods / folder, events)] = folder
        except OSError as error:
            if not depth or error.errno not in (errno.ENOENT, errno.ENOTDIR):
                self._fail(f"watch {self.pods / folder}", error)
        if depth == 2:
            yield folder
            return
        try:
            names = subfolders(self.pods / folder)
        except OSError as error:
            self._fail(f"list {self.pods / folder}", error)
            return
        for name in names:
            yield from self._watch_tree(os.path.join(folder, name))

    def _folder_event(self, watch: int, mask: int, name: str) -> Iterator[str]:
        folder = self._watched_folders[watch]
        if mask & IN_IGNORED:
            del self._watched_folders[watch]
            self.needs_rescan |= not folder
        elif "/" not in folder:
            below = os.path.join(folder, name)
            if mask & IN_ISDIR and mask & (IN_CREATE | IN_MOVED_TO):
                yield from self._watch_tree(below)
            elif mask & IN_MOVED_FROM:
                yield from (each for each in self.folders if f"{each}/".startswith(f"{below}/"))
        elif named := log_name(name):
            yield folder
            if named.is_live and not mask & IN_ISDIR:
                self._live_name_event(folder, named.restart, mask)

    def _live_name_event(self, folder: str, restart: int, mask: int) -> None:
        if mask & IN_CREATE:  # known even if it is gone before it can be opened
            self.run_of(folder, restart)
        if run := self.folders.get(folder, {}).get(restart):
            if run.segments:
                last = run.segments[-1].history
                last.is_last |= run.is_followed and bool(mask & IN_DELETE)
                last.is_rotated |= bool(mask & IN_MOVED_FROM or (last.is_last and mask & IN_CREATE))
            run.is_followed = False

    def _docker_event(self, watch: int, mask: int, name: str) -> Iterator[str]:
        run = self._watched_docker[watch]
        if mask & IN_IGNORED:
            del self._watched_docker[watch]
        elif named := docker_logs.file_name(run.restart, name):
            yield run.folder
            if named.is_live:
                # A container's link is removed before its files. The other order is a rotation.
                if mask & IN_DELETE and run.is_followed and run.segments:
                    run.segments[-1].history.is_rotated = True
                self._live_name_event(run.folder, run.restart, mask)

    def _file_event(self, run: ContainerRun, segment: Segment, mask: int) -> None:
        assert segment.file
        closing = segment.history.closing
        if mask & IN_CLOSE_WRITE:
            closing.note_closed(time.time(), segment.file.stat().st_size, observed=True)
        elif closing.closed is not None and segment.file.has_writer():
            closing.note_writer(time.time())
        else:
            return
        self.changed(run)

    def scan(self, folders: set[str]) -> None:
        for folder in folders:
            try:
                found, links = open_snapshot(self.pods, folder)
                listed = {name.restart for name, _ in found}
                linked = dict(self._docker_ids(folder, links))
                for restart in {*listed, *linked, *self.folders.get(folder, ())}:
                    run = self.run_of(folder, restart)
                    assert run
                    if restart in linked and restart not in listed:
                        self._match_docker(run, linked[restart])
                    else:
                        files = [each for each in found if each[0].restart == restart]
                        rotated = sum(not name.is_live for name, _ in files)
                        self._match(run, files, f"{OLDEST_OF}{rotated}" if rotated else NOTHING)
                    self.changed(run)
            except OSError as error:
                self._fail(f"read {self.pods / folder}", error)

    def _docker_ids(self, folder: str, links: dict[LogName, str]) -> Iterator[tuple[int, str]]:
        for name, target in links.items():
            try:
                yield name.restart, docker_logs.container_of(target, self._docker)
            except docker_logs.LinkError as error:
                message = f"skipped {folder}/{name.text}: {error}. Fix: {error.fix}"
                metrics.dropped("not-a-file", message)

    def _match_docker(self, run: ContainerRun, container: str) -> None:
        run.docker_id, folder = container, self._docker / container
        try:  # before the listing, so that no rotation falls between the two
            self._watched_docker[self.events.watch(folder, _FOLDER_EVENTS | IN_DONT_FOLLOW)] = run
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                self._fail(f"watch {folder}", error)
        files = docker_logs.open_files(self._docker, container, run.restart)
        self._match(run, files, docker_logs.oldest_follows(folder, files))

    def _match(self, run: ContainerRun, listed: Listed, oldest_follows: str) -> None:
        for known in run.segments:
            known.is_listed, known.is_live, known.is_only_copy = False, False, True
        for at, (name, file) in enumerate(listed):
            if file.compressed and not file.head() and file.has_writer():
                file.close()  # kubelet is still compressing it: see log_files
                self.needs_rescan = True
                continue
            segment = run.segment_of(file) or run.add(
                file, [later for _, later in listed[at + 1 :]], oldest_follows
            )
            if not file.compressed:
                run.note_size(segment, file.stat().st_size)
            if segment.file or segment.history.is_read:
                file.close()
            else:
                segment.file, segment.history.was_dropped = file, False
                segment.history.inode, segment.history.compressed = file.inode, file.compressed
                self.hold.link(run, segment)
                self._watch_file(run, segment)
            segment.is_listed, segment.is_live = True, name.is_live
            segment.history.is_rotated = not name.is_live
            segment.is_only_copy = segment.history.inode != file.inode
        if run.segments and run.segments[-1].is_live:
            run.segments[-1].history.is_last = False
            run.is_followed = not self.needs_rescan
        run.unlisted_at = None if listed else run.unlisted_at or time.time()

    def _watch_file(self, run: ContainerRun, segment: Segment) -> None:
        """Watch a file by its descriptor, since it can outlive its folder."""
        assert segment.file
        # Check first, or a close in between would be recorded twice and look like a reopening.
        self._look_for_writer(segment)
        try:
            self._watches[segment] = self.events.watch(segment.file.path, _FILE_EVENTS)
            self._watched_files[self._watches[segment]] = run, segment
        except OSError as error:
            segment.history.closing.is_watched = False
            self._fail(f"watch {self.pods / run.name}", error)

    def _look_for_writer(self, segment: Segment) -> None:
        assert segment.file
        closing, has_writer = segment.history.closing, segment.file.has_writer()
        status, now = segment.file.stat(), time.time()
        # A short run can be over in the moment between the file's creation and this look.
        is_prompt = status.st_mtime > max(self._started, now - PROMPT_SECONDS)
        closing.is_watched = bool(has_writer) or is_prompt
        if has_writer:
            closing.note_writer(now)
        # inotify reports a new file before its creator has opened it. That is no close.
        elif has_writer is not None and (status.st_size or not is_prompt):
            closing.note_closed(now, status.st_size, observed=False)

    def _fail(self, doing: str, error: OSError) -> None:
        self.needs_rescan = True
        problem = error.strerror
        if error.errno == errno.ENOSPC:
            problem = "raise the sysctl fs.inotify.max_user_watches"
        metrics.failing(PART, f"cannot {doing}: {problem}; retrying every second")
