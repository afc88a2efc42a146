"""Whether a log still moves, or did when a deadline or a deletion stopped its pod."""

import re
from collections.abc import Iterator
from functools import partial

from afterpod.query.archives import Archives
from afterpod.query.logs import completeness
from afterpod.query.logs.selection import Selection
from afterpod.query.logs.tails import last_lines
from afterpod.records import Log, Part
from afterpod.runs.pods import ArchivedPod
from afterpod.runs.workload_runs import WorkloadRun
from afterpod.runtime import times

# A shorter silence than this, or than this share of the run, is ordinary.
LONG_SILENCE_SECONDS = 30
LONG_SILENCE_SHARE = 0.1
# Enough to get past what a program prints while it shuts down.
_LINES_AFTER_STOP = 500
_CHARACTERS = 256 << 10
# tqdm's elapsed time.
_BAR_CLOCK = re.compile(r"\[((?:\d{1,4}:)?\d\d:\d\d)[<,]")


class Stall(Part, kw_only=True):
    stopped: str
    deadline_seconds: int | None = None
    job_age_seconds: float | None = None  # at the stop, if the deadline was not recorded
    running_seconds: float | None = None  # from the container's start to the stop
    last_output: str | None = None  # of any pod that was stopped with it
    silent_seconds: float | None = None  # only where the lines' times show it
    # The runtime dates a line when it ends, so an unfinished one gets the time of the kill.
    unfinished_line: bool = False
    progress_seconds: int | None = None  # the elapsed time that an unfinished progress bar shows

    @property
    def is_long_silence(self) -> bool:
        least = max(LONG_SILENCE_SECONDS, LONG_SILENCE_SHARE * (self.running_seconds or 0))
        is_most_of_run = (self.silent_seconds or 0) > max((self.running_seconds or 0) / 2, 5)
        return (self.silent_seconds or 0) >= least or is_most_of_run


def _deadline(pod: ArchivedPod) -> int | None:
    """The activeDeadlineSeconds that ended it. Any other limit has a subcause of its own."""
    if pod.verdict.subcause == "job-deadline":
        return next(filter(None, (job.deadline_seconds for job in reversed(pod.jobs))), None)
    return pod.first.deadline_seconds if pod.first and not pod.verdict.subcause else None


def _bar_seconds(line: Log) -> int | None:
    clocks = _BAR_CLOCK.findall(line.message[-1000:])
    parts = reversed(clocks[-1].split(":")) if clocks else ()
    return sum(int(part) * 60**place for place, part in enumerate(parts)) if clocks else None


def _own_lines(
    archives: Archives, run: WorkloadRun, pods: list[ArchivedPod], count: int, **period: str
) -> list[Log]:
    """The last lines of each container but the sidecars, which print whatever the job does."""
    sidecars = {c.name for each in pods for c in each.containers if c.type == "sidecar"}
    selection = Selection(archives, run.record_set, pods)
    selection.since, selection.until = period.get("since"), period.get("until")
    lines = last_lines(selection, count, max_characters=_CHARACTERS)
    return [line for line in lines if line.container not in sidecars]


def last_output(archives: Archives, run: WorkloadRun) -> str | None:
    """The time of the newest line of the pods that run now."""
    pods = [pod for pod in run.pods if pod.is_live and pod.phase == "Running"]
    lines = _own_lines(archives, run, pods, 1) if pods else []
    return max((line.time for line in lines), default=None)


def silence_notes(last: str | None) -> Iterator[str]:
    if last and (seconds := times.seconds_between(last, times.now())) >= LONG_SILENCE_SECONDS:
        yield (
            f"Its last output in the archive is from {last[:10]} {last[11:19]} UTC, "
            f"{times.duration_text(seconds)} ago."
        )


def stall_of(archives: Archives, run: WorkloadRun, pod: ArchivedPod) -> Stall | None:
    """Measure the silence before the stop, over all pods that ran then: often only one prints."""
    if pod.cause not in ("deadline", "deleted") or pod.was_replaced or not pod.is_watched:
        return None
    stopped = pod.verdict.time
    stall = Stall(
        stopped=stopped, deadline_seconds=_deadline(pod) if pod.cause == "deadline" else None
    )
    created = [job.time for job in pod.jobs if not job.object.api_version]
    if pod.cause == "deadline" and stall.deadline_seconds is None and created:
        # Older archives do not have the Job's deadline, and a queue's is not in the Job.
        stall.job_age_seconds = times.seconds_between(min(created), stopped)
    if not (starts := pod.start_times):
        return stall
    stall.running_seconds = max(times.seconds_between(max(starts), stopped), 0)
    pods = [p for p in run.pods if p.created <= stopped <= (p.ended or stopped) or p is pod]
    if completeness.losses(pods, run.record_set):
        return stall
    read = partial(_own_lines, archives, run, pods)
    before, after = read(1, until=stopped), read(_LINES_AFTER_STOP, since=stopped)
    firsts = {(x.uid, x.container, x.stream): x for x in reversed(after)}.values()
    unfinished = [x for x in firsts if x.partial or "\r" in x.message.rstrip("\r")]
    stall.last_output = before[-1].time if before else None
    if unfinished:
        stall.unfinished_line, stall.progress_seconds = True, _bar_seconds(unfinished[0])
    elif before:
        stall.silent_seconds = round(times.seconds_between(before[-1].time, stopped), 3)
    return stall


def stall_notes(stall: Stall) -> Iterator[str]:
    """Say what is known about the time before the stop."""
    if (seconds := stall.deadline_seconds) is not None:
        yield f"The deadline was {times.duration_text(seconds)} (activeDeadlineSeconds: {seconds})."
    if stall.job_age_seconds is not None:
        age = times.duration_text(stall.job_age_seconds)
        yield f"The deadline passed {age} after the Job was created."
    if silence := _silence_note(stall):
        yield silence


def _silence_note(stall: Stall) -> str | None:
    ran = times.duration_text(stall.running_seconds or 0)
    if stall.unfinished_line and stall.progress_seconds is not None:
        return (
            f"Its progress bar stands at {times.duration_text(stall.progress_seconds)} elapsed, "
            f"and the container had run for {ran}. An unfinished line gets the time of the kill, "
            "so the log cannot show when the bar last moved."
        )
    if stall.unfinished_line:
        return (
            "Its last line is unfinished and so has the time of the kill: the log cannot show "
            "how long it had been silent."
        )
    if stall.silent_seconds is None or stall.last_output is None:
        return None
    silent = times.duration_text(stall.silent_seconds)
    if stall.is_long_silence:
        return (
            f"Its log had been silent for {silent} when it was stopped: the last line is from "
            f"{stall.last_output[11:19]}, and the container ran for {ran}."
        )
    when = f"{silent} before" if stall.silent_seconds >= 1 else "just before"
    return f"It was still printing: its last line came {when} it was stopped."


def stall_advice(stall: Stall, is_deadline: bool) -> str | None:
    """Replace the cause's usual advice, where the log says more."""
    find_hang = (
        "To see where it waits, run `py-spy dump` in the pod next time, or call "
        "faulthandler.dump_traceback_later."
    )
    if not is_deadline:
        return None
    if stall.is_long_silence:
        return f"It probably hung, and then more time will not help. {find_hang}"
    if stall.running_seconds is None:
        return "No container started before the deadline: the timeline shows what it waited for."
    if stall.silent_seconds is None:
        return f"Check whether it hung or was only slow before you change the deadline. {find_hang}"
    return (
        "Check in its last lines that it was making progress, and not retrying or waiting. If so, "
        "it needs a longer time limit (such as activeDeadlineSeconds), or checkpoints."
    )
