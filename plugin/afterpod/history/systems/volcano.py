"""Volcano's Job, and the PodGroup that queues it.

https://github.com/volcano-sh/volcano/tree/ed72c7c815a9fd547a787134676f73d42e9d049c/pkg/controllers/job
"""

import re

from afterpod.history.systems.definitions import (
    UUID,
    EventPattern,
    Meaning,
    OwnerKind,
    System,
    labels_or_annotations,
)

# It says this of healthy jobs too. A real reason follows a semicolon.
_NOT_READY = r"[^;]*pod group is not ready[^;]*"
# A policy with a timeout reports `Execute action … after 10m` when its timer starts.
_ACTION = r"Job (ExecuteAction|CommandIssued): Start to execute \w+"
_STATUS_MESSAGE = re.compile(r'Status:"Failure", Message:"((?:[^"\\]|\\.)*)"')


def _readable_refusal(reason: str | None, message: str) -> str | None:
    """Takes the API server's sentences out of the Go dump that a refusal is reported in."""
    quoted = _STATUS_MESSAGE.findall(message) if reason == "FailedCreate" else ()
    found = sorted({re.sub(r'\\(["\\])', r"\1", text) for text in quoted})
    return f"Error creating: {'; '.join(found)}" if found else None


VOLCANO = System(
    kinds=["vcjob"],
    aliases={"vj": "vcjob", "job.batch.volcano.sh": "vcjob", "jobs.batch.volcano.sh": "vcjob"},
    workloads=[
        {
            "kind": "vcjob",
            "owner": r"batch\.volcano\.sh/Job",
            "name": ["owner-name", *labels_or_annotations("volcano.sh/job-name")],
            "uid": "owner-uid",
            "role": labels_or_annotations("volcano.sh/task-spec"),
            "index": [*labels_or_annotations("volcano.sh/task-index"), r"pod-name ~ .*-(\d+)"],
            # v1.4 has only the version, which rises with each attempt but can skip numbers.
            "attempt": [
                "annotation:volcano.sh/job-retry-count",
                "annotation:volcano.sh/job-version",
            ],
        },
        {  # named after its Job, in newer versions with the uid. `podgroup-<uid>` has no Job.
            "kind": "vcjob",
            "owner": r"scheduling\.volcano\.sh/PodGroup",
            "name": f"owner-name ~ (?!podgroup-{UUID}$)(.+?)(?:-{UUID})?",
            "uid": f"owner-name ~ .+-({UUID})",
        },
    ],
    owners=[
        OwnerKind(
            kind="batch.volcano.sh/Job",
            phase="state.phase",
            reason="state.reason",
            message="state.message",
            time="state.lastTransitionTime",
            states={
                "Pending": "pending",
                "Running": "running",
                "Restarting": "restarting",
                "Completing|Completed": "succeeded",
                "Aborting|Aborted|Terminating|Terminated": "aborted",
                "Failed": "failed",
            },
        ),
        OwnerKind(
            kind="scheduling.volcano.sh/PodGroup",
            is_queue=True,
            phase="phase",
            ignore=_NOT_READY,
            states={"Pending|Unschedulable": "queued", "Inqueue|Running": "admitted"},
        ),
    ],
    events={
        "Job (PVCError|PodGroupError|PluginError):": "blocked",
        f"{_ACTION} (Abort|Terminate)Job|Job ExecuteAction: Job failed on action": "aborted",
        f"{_ACTION} CompleteJob": "succeeded",
        f"{_ACTION} (Restart|Resume)Job": "restarting",
        f"PodGroup Unschedulable: (?!{_NOT_READY}$)": "queued",
        "PodGroup Scheduled:": "admitted",
    },
    reworded=_readable_refusal,
    commands=["CommandIssued"],
    pod_events=[
        EventPattern("Evict", "preempt|reclaim", Meaning("preempted")),
        EventPattern("Evict", "", Meaning("evicted", "scheduler-eviction")),
    ],
    gang_wait="can possibly be assigned to|^[^;]*pod group is not ready",
)
