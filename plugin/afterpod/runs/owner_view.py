"""What a run's owners say about it, from their status and, where that is missing, their Events."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from afterpod.history.owner_reports import (
    CREATED,
    DELETED,
    QUEUE_STATES,
    WATCHED,
    OwnerReport,
    reports_in,
)
from afterpod.records import Job
from afterpod.runs.workload_runs import WorkloadRun


class OwnerView(NamedTuple):
    ending: OwnerReport | None = None
    hold: OwnerReport | None = None  # it is suspended, or has not started
    is_live: bool = False
    is_final: bool = False  # no controller above them can start the workload again
    is_deleted: bool = False
    queue: Sequence[OwnerReport] = ()  # why it lost its place, and why it has none
    reports: Sequence[OwnerReport] = ()  # all of them, oldest first

    @property
    def command(self) -> OwnerReport | None:
        """The user's command that brought the ending about."""
        last = next((report for report in reversed(self.reports) if report.is_command), None)
        return last if last and self.ending and last.state == self.ending.state else None


class _Owner(NamedTuple):
    """One object, as last seen."""

    uid: str | None
    report: OwnerReport
    has_status: bool  # it is watched, so its ending will be seen
    is_deleted: bool

    @property
    def is_live(self) -> bool:
        is_open = not (self.report.is_final or self.is_deleted)
        return is_open and (self.has_status or self.report.state == "suspended")


def _latest(reports: list[OwnerReport]) -> OwnerReport | None:
    """Within a second an ending wins, and otherwise the report that was seen last."""
    return max(reversed(reports), key=lambda r: (r.time[:19], r.is_final), default=None)


def _owner(run: WorkloadRun, uid: str | None, reports: list[OwnerReport]) -> _Owner | None:
    records = run.record_set.jobs.get(uid, [])
    watched = [record.status is None for record in records if record.condition == WATCHED]
    if not all(watched[-1:]):  # its last status is out of date, unless it was an ending
        reports = [r for r in reports if r.is_final or not isinstance(r.record, Job)]
    status = _latest([report for report in reports if isinstance(report.record, Job)])
    has_status = status is not None
    report = _latest(reports)
    is_deleted = any(record.condition == DELETED for record in records)
    # An Event can announce what then does not happen. It outranks a status only where no other
    # will come: the object is gone, or its controller has refused it without writing one.
    if status and report:
        is_untouched = isinstance(status.record, Job) and status.record.condition == CREATED
        is_last_word = is_deleted or (is_untouched and report.state == "refused")
        if status.is_final or not (report.is_final and is_last_word):
            report = status
    if report is None:
        return None
    if not (has_status or report.is_final) and any(p.created >= report.time for p in run.pods):
        report = report._replace(state="running")  # new pods have overtaken it
    return _Owner(uid, report, has_status, is_deleted)


def _owners(run: WorkloadRun, reports: list[OwnerReport]) -> list[_Owner]:
    """The newest object of each name, since a JobSet makes its Jobs again under their names."""
    by_uid: dict[str | None, list[OwnerReport]] = defaultdict(list)
    for report in reports:
        by_uid[report.record.object.uid].append(report)
    # An object's first report is its creation, wherever that was seen.
    newest = {
        (own[0].record.object.kind, own[0].record.object.name): uid for uid, own in by_uid.items()
    }
    return [owner for uid in newest.values() if (owner := _owner(run, uid, by_uid[uid]))]


def _queue(run: WorkloadRun, reports: list[OwnerReport]) -> list[OwnerReport]:
    """The latest eviction and the latest reason for waiting, since it was last admitted."""
    since = max((at for at, report in enumerate(reports) if report.state == "admitted"), default=-1)
    newest = run.pods[-1].created if run.pods and not run.is_pod else ""
    current = [report for report in reports[since + 1 :] if report.time >= newest]
    evictions = [report for report in current if report.state in ("preempted", "evicted")]
    queued = [report for report in current if report.state == "queued"]
    explained = [report for report in queued if report.record.reason]
    return [*evictions[-1:], *(explained or queued)[-1:]]


def _ended_by_queue(run: WorkloadRun, reports: list[OwnerReport]) -> OwnerReport | None:
    """The report that its queue has given it up, unless it was then queued again."""
    of_queue = [report for report in reports if report.is_of_queue or report.state == "admitted"]
    again = [report.time[:19] for report in of_queue if report.state in ("admitted", "requeued")]
    since = max([*again, *(pod.created[:19] for pod in run.pods[-1:])], default="")
    endings = [report for report in of_queue if report.is_final and report.time[:19] >= since]
    return min(endings, key=lambda report: not isinstance(report.record, Job), default=None)


def _hold(owners: list[_Owner]) -> OwnerReport | None:
    held = (o.report for o in owners if o.is_live and o.report.state in ("suspended", "pending"))
    return next(held, None)


def _of_batch_jobs(run: WorkloadRun, jobs: list[_Owner]) -> OwnerView:
    # One Job's Events say nothing about the others of its run, which may not have been seen.
    jobs = [job for job in jobs if job.has_status or run.uid in (job.uid, None)]
    endings = [job.report for job in jobs if job.report.is_final]
    failures = [report for report in endings if report.state != "succeeded"]
    uids = [job.uid for job in jobs] or [pod.uid for pod in run.pods]  # it can be one bare pod
    is_live = any(job.is_live for job in jobs)
    has_ended = not is_live and (failures or len(endings) == len(jobs))
    return OwnerView(
        ending=next(iter(failures or endings), None) if has_ended else None,
        hold=_hold(jobs),
        is_live=is_live,
        is_final=run.uid is not None and set(uids) == {run.uid},
    )


def view_of(run: WorkloadRun) -> OwnerView:
    """Combines the reports. A custom resource outranks the batch Jobs that it creates."""
    if run.is_pod or run.is_narrowed:
        own = reports_in(record for pod in run.pods[-1:] for record in pod.records)
        return OwnerView(is_final=True, queue=_queue(run, own))
    reports = reports_in(run.records)
    of_owners = [
        report
        for report in reports
        if not (report.state in QUEUE_STATES or report.is_of_queue or report.is_of_part(run.uid))
        or (report.state == "suspended" and report.is_of_queue)
    ]
    tops = _owners(run, [report for report in of_owners if not report.is_of_batch_job])
    if any(top.has_status and top.is_live for top in tops):
        tops = [top for top in tops if top.has_status]
    if ending := _latest([top.report for top in tops if top.report.is_final]):
        view = OwnerView(ending, is_final=True)
    else:
        jobs = _owners(run, [report for report in of_owners if report.is_of_batch_job])
        view = _of_batch_jobs(run, jobs)
        if any(top.is_live for top in tops):
            view = OwnerView(hold=_hold(tops) or view.hold, is_live=True)
        elif tops and all(top.is_deleted for top in tops):
            view = view._replace(is_final=True)
        if not view.ending and (ending := _ended_by_queue(run, reports)):
            view = OwnerView(ending, is_final=True)
    return view._replace(is_deleted=_is_deleted(run), queue=_queue(run, reports), reports=reports)


def _is_deleted(run: WorkloadRun) -> bool:
    """Whether the run's first object is gone. Those that it creates come and go."""
    records = [record for record in run.records if isinstance(record, Job)]
    first = min(records, key=lambda r: (r.condition != CREATED, r.time), default=None)
    return first is not None and any(
        record.condition == DELETED and record.object.uid == first.object.uid for record in records
    )
