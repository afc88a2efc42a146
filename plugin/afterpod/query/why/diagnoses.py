"""Diagnoses archived pods: picks the container run, reads the end of its log, and asks the engine.

Queries and the writer's `diagnosis` records both come from `diagnose_pods`, so they agree.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, NamedTuple

from afterpod.causes import Cause
from afterpod.history import reasons
from afterpod.query.archives import Archives
from afterpod.query.logs.partial_lines import LineJoiner
from afterpod.query.logs.selection import Selection
from afterpod.query.logs.tails import last_lines
from afterpod.records import Diagnosis, Exit, Log
from afterpod.runs.pods import CLOCK_SLACK_SECONDS, ArchivedPod
from afterpod.runs.record_set import RecordSet
from afterpod.runs.rows import DiagnosisAnswer
from afterpod.runtime import times

if TYPE_CHECKING:
    from afterpod.diagnosis.engine import FoundError
    from afterpod.diagnosis.window import LogLine

# Text read from the end of one log. More than the engine's window, which counts only the last
# frame of a progress bar.
MAX_CHARACTERS = 2 << 20
# Bounds the memory for lines that wait for the engine.
PODS_AT_ONCE = 64
# This many logs get the engine's whole window at once. The others start with a short one, and
# keep its result if its first QUIET_LINES hold no error.
FEW_PODS = 4
SHORT_WINDOWS = (200, 800)
QUIET_LINES = 80
# Logs that one request reads, so that it ends within seconds.
MAX_PODS = 1000
MAX_SUSPECTS = 2
# With these exit codes, the engine accepts only a stack trace or a crash.
_SIGNALLED = (137, 143)
# These explain an ending by themselves. An error in the log then usually follows from them.
_IMPOSED_CAUSES = ("oom-killed", "evicted", "preempted", "node-lost")


def diagnosis_answer(record: Diagnosis | None, is_victim: bool = False) -> DiagnosisAnswer | None:
    if record is None:
        return None
    return DiagnosisAnswer(
        line=record.message,
        excerpt=record.excerpt,
        pod=record.pod,
        uid=record.uid,
        container=record.container,
        restart=record.restart,
        time=record.time,
        signature=record.signature,
        blames_peer=is_victim or blames_peer(record),
    )


def blames_peer(record: Diagnosis) -> bool:
    return bool(record.peer and record.peer.get("in_job"))


def is_explained_by_log(cause: Cause | None) -> bool:
    """Whether a diagnosis says more about such an ending than the cause does."""
    return cause not in _IMPOSED_CAUSES


class _FailedLog(NamedTuple):
    """A container run that may have printed the error."""

    pod: ArchivedPod
    container: str | None  # None for a pod that is known only by its lines
    restart: int | None = None
    exit: Exit | None = None
    is_own_exit: bool = False
    stopped: str | None = None  # when the pod was stopped from outside, in whole seconds

    @property
    def exit_code(self) -> int:
        """A run that did not exit by itself counts as signalled, whatever code it then gave."""
        code = self.exit.exit_code if self.exit else None
        if code == 0 and self.pod.verdict.subcause == "task-failed":
            code = 1  # its system hides the job's own
        is_signalled = self.stopped or self.pod.verdict.subcause in (
            "step-timeout",
            "step-cancelled",
        )
        return code if code and not is_signalled else _SIGNALLED[-1]

    @property
    def termination_message(self) -> str | None:
        return self.exit.termination_message if self.exit and self.is_own_exit else None


def _candidates(pod: ArchivedPod) -> Iterator[_FailedLog]:
    """Yield the runs that failed by themselves, then those that were stopped or still run."""
    verdict = pod.verdict
    for each in (*(verdict.containers or (verdict,)), verdict.earlier):
        exited = each.exit if each and not each.stop and each.cause != "succeeded" else None
        if exited and exited.reason not in reasons.START_FAILURES:
            yield _FailedLog(pod, exited.container, exited.restart, exited, is_own_exit=True)
    if verdict.exit and not verdict.stop:
        return
    if not pod.is_watched:
        yield _FailedLog(pod, None)
    stop = pod.evidence.stop if pod.evidence else None
    latest = dict(sorted(pod.container_ids.values()))
    for container in pod.containers:
        restart = latest.get(container.name, container.restart if container.id else None)
        if container.type not in ("main", "init") or restart is None:
            continue
        exited = pod.exits.get((container.name, restart))
        code = exited.exit_code if exited else container.exit_code
        if code != 0 or (exited and pod.evidence and not pod.evidence.ended_before_stop(exited)):
            stopped = (stop.time or verdict.time) if stop else None
            yield _FailedLog(pod, container.name, restart, exited, stopped=stopped)


def _selections(
    archives: Archives, record_set: RecordSet, candidates: list[_FailedLog]
) -> Iterator[tuple[Selection, list[_FailedLog]]]:
    """Read pods together where possible, since the lines of a job's pods share their blocks."""
    together: dict[str | None, list[_FailedLog]] = defaultdict(list)
    for each in candidates:
        pod, exited = each.pod, each.exit
        container = each.container if len(pod.containers) > 1 else None
        if not any(restart for _, restart in (*pod.container_ids.values(), *pod.exits)):
            together[container].append(each)
            continue
        selection = Selection(archives, record_set, [pod], container=container)
        if exited and exited.started and exited.finished:  # so that no other run is read
            selection.since = times.shifted(exited.started, -CLOCK_SLACK_SECONDS)
            selection.until = times.shifted(exited.finished, CLOCK_SLACK_SECONDS)
        yield selection, [each]
    for container, group in together.items():
        for at in range(0, len(group), PODS_AT_ONCE):
            part = group[at : at + PODS_AT_ONCE]
            pods = [each.pod for each in part]
            yield Selection(archives, record_set, pods, container=container), part


def _lines_of(candidate: _FailedLog, pieces: list[Log]) -> list[Log]:
    """Join the candidate's lines, up to its stop: what follows SIGTERM is only a reaction."""
    container, restart = candidate.container, candidate.restart
    if container is None and pieces:
        container, restart = pieces[-1].container, pieces[-1].restart
    cutoff = times.shifted(candidate.stopped, 1) if candidate.stopped else "9"
    if candidate.exit and candidate.exit.exit_code and candidate.pod.verdict.task:
        cutoff = times.shifted(candidate.exit.time, 1e-6)  # the container outlives the job's script
    pieces = [x for x in pieces if x.restart in (None, restart) and x.time < cutoff]
    joiner = LineJoiner([candidate.pod])
    whole = joiner.add([x for x in pieces if x.container in (None, container)])
    return [*whole, *joiner.unfinished()]


def _engine_lines(lines: list[Log]) -> "list[LogLine]":
    # Imported late, so that a query without a failure starts faster.
    from afterpod.diagnosis.window import LogLine

    return [LogLine(line.message, line.time, line.stream) for line in lines]


@contextmanager
def _guard(archives: Archives, pod: ArchivedPod, missing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the rules meet any text, and the other answers do not need them
        archives.warn(
            f"pod {pod.name} has no {missing}, because of a bug in afterpod: "
            f"{type(error).__name__} while reading its log"
        )


def _exit_code(candidate: _FailedLog, lines: list[Log]) -> int:
    """A pod with no status may still be running, unless someone saved its log to ask about it."""
    is_saved = lines and not (candidate.pod.is_watched or lines[-1].uid or lines[-1].stream)
    return 1 if is_saved else candidate.exit_code


def _ends(
    archives: Archives, record_set: RecordSet, candidates: list[_FailedLog], window: int
) -> Iterator[tuple[_FailedLog, list[Log], bool]]:
    """Yield each one's last lines, and whether they are its whole log."""
    for selection, part in _selections(archives, record_set, candidates):
        ends = defaultdict(list)
        for line in last_lines(selection, window, max_characters=MAX_CHARACTERS):
            ends[line.pod, line.uid].append(line)
        for each in part:
            pieces = ends[each.pod.name, each.pod.uid]
            yield each, _lines_of(each, pieces), len(pieces) <= window


def _search(
    archives: Archives, record_set: RecordSet, candidates: list[_FailedLog], windows: Sequence[int]
) -> Iterator[tuple[ArchivedPod, Diagnosis]]:
    """Try each window in turn, on the logs whose failure may have begun before the last one."""
    from afterpod.diagnosis.engine import diagnose

    for window in windows:
        unsure = []
        for each, lines, is_whole in _ends(archives, record_set, candidates, window):
            finding, is_settled = None, True
            with _guard(archives, each.pod, "diagnosis"):
                status = each.termination_message, _exit_code(each, lines)
                found = diagnose(_engine_lines(lines), *status)
                is_settled = is_whole or window == windows[-1] or _is_conclusive(each, lines, found)
                finding = found
            if not is_settled:
                unsure.append(each)
            elif diagnosis := _record(each, lines, finding):
                yield each.pod, diagnosis
        candidates = unsure


def _is_conclusive(candidate: _FailedLog, lines: list[Log], finding: "FoundError | None") -> bool:
    """Whether a short window begins with ordinary output, so that it holds the whole failure."""
    from afterpod.diagnosis.engine import is_ordinary

    if not (finding.is_final if finding else candidate.exit_code in _SIGNALLED):
        return False
    return len(lines) > QUIET_LINES and is_ordinary(_engine_lines(lines[:QUIET_LINES]))


def _record(
    candidate: _FailedLog, lines: list[Log], finding: "FoundError | None"
) -> Diagnosis | None:
    pod, container, restart, exited, _, stopped = candidate
    if container is None and lines:
        container, restart = lines[-1].container, lines[-1].restart
    if finding is None:
        return None
    time = finding.time or (exited and exited.finished) or pod.verdict.time
    if stopped and time >= stopped and finding.peer:  # its peers were stopped at the same moment
        return None
    peer = finding.peer and {k: v for k, v in asdict(finding.peer).items() if v is not None}
    return Diagnosis(
        time=time,
        namespace=pod.namespace,
        pod=pod.name,
        uid=pod.uid,
        node=pod.node,
        workload=pod.workload,
        workload_uid=pod.workload_uid,
        cluster=pod.cluster,
        message=finding.line,
        container=container,
        restart=restart,
        excerpt=list(finding.excerpt),
        signature=finding.signature,
        rank=finding.rank,
        peer=peer or None,
    )


def reported_error(pod: ArchivedPod, message: str) -> Diagnosis | None:
    """Diagnose the end of a log that an owner's status quotes, as a RayJob's does."""
    from afterpod.diagnosis.engine import diagnose

    return _record(_FailedLog(pod, None), [], diagnose([], message.partition("\n")[2], 1))


def stored_diagnosis(pod: ArchivedPod) -> Diagnosis | None:
    records = [record for record in reversed(pod.others) if isinstance(record, Diagnosis)]
    return max(records, key=lambda record: record.is_final, default=None)


def needs_log(pod: ArchivedPod) -> bool:
    """Whether diagnosing the pod means reading its log."""
    stored = stored_diagnosis(pod)
    return pod.cause != "succeeded" and not (stored and stored.is_final) and any(_candidates(pod))


def newest_lines(
    archives: Archives, record_set: RecordSet, pods: list[ArchivedPod]
) -> Iterator[Log]:
    """Yield at least the last line of each container."""
    for at in range(0, len(pods), PODS_AT_ONCE):
        selection = Selection(archives, record_set, pods[at : at + PODS_AT_ONCE])
        yield from last_lines(selection, 1, max_characters=MAX_CHARACTERS)


def diagnose_pods(
    archives: Archives, record_set: RecordSet, pods: Iterable[ArchivedPod], limit: int = MAX_PODS
) -> dict[ArchivedPod, Diagnosis]:
    """Find each pod's error. Some pods' logs do not say why.

    A stored diagnosis stands if it is final, or if its log has expired. Pass the pods that matter
    most first: at most `limit` logs are read.
    """
    failed = [pod for pod in pods if pod.cause != "succeeded"]
    found = {pod: stored for pod in failed if (stored := stored_diagnosis(pod))}
    unread = list(filter(needs_log, failed))
    doubtful = [pod for pod in unread[:limit] if pod in found]
    remaining = {
        (line.uid, line.container) for line in newest_lines(archives, record_set, doubtful)
    }
    for pod in doubtful:
        if (pod.uid, found[pod].container) in remaining:
            del found[pod]
    waiting = [list(_candidates(pod)) for pod in unread if pod not in found]
    if len(waiting) > limit:
        archives.warn(
            f"only the logs of {MAX_PODS:,} failed pods were searched for errors: "
            "narrow the query with --since, -n or -l"
        )
        del waiting[limit:]
    while waiting:
        from afterpod.diagnosis.sampling import WINDOW_LINES

        turn = [candidates.pop(0) for candidates in waiting]
        found.update(_search(archives, record_set, turn[:FEW_PODS], [WINDOW_LINES]))
        found.update(_search(archives, record_set, turn[FEW_PODS:], [*SHORT_WINDOWS, WINDOW_LINES]))
        waiting = [rest for rest in waiting if rest and rest[0].pod not in found]
    return found


def suspected_errors(
    archives: Archives, record_set: RecordSet, pod: ArchivedPod, diagnosis: Diagnosis | None
) -> list[DiagnosisAnswer]:
    """Guess at other lines that may be the error. They are never stored, so its log is read."""
    if pod.cause == "succeeded" or not is_explained_by_log(pod.cause):
        return []
    may_be_saved = not (pod.is_watched or pod.uid)
    failed = (each for each in _candidates(pod) if may_be_saved or each.exit_code not in _SIGNALLED)
    logs = [e for e in failed if not diagnosis or e.container in (None, diagnosis.container)][:1]
    if not logs:
        return []
    from afterpod.diagnosis.engine import find_suspects
    from afterpod.diagnosis.sampling import WINDOW_LINES

    suspects: list[DiagnosisAnswer] = []
    seen = {diagnosis.signature} if diagnosis else set()
    for each, lines, _ in _ends(archives, record_set, logs, WINDOW_LINES):
        with _guard(archives, pod, "suspects"):
            for found in find_suspects(_engine_lines(lines), _exit_code(each, lines)):
                if found.signature not in seen:
                    seen.add(found.signature)
                    suspects += filter(None, [diagnosis_answer(_record(each, lines, found))])
                if len(suspects) == MAX_SUSPECTS:
                    break
    return suspects
