"""Kueue, which queues a job by suspending it, and reports on its Workload and on the job.

https://github.com/kubernetes-sigs/kueue/blob/ff69552e79ad21652c36caa97038382e55625cf7/apis/kueue/v1beta2/workload_types.go
"""

from afterpod.history.systems.definitions import EventPattern, Meaning, OwnerKind, System

# A Workload is named after the kind and name of what it queues.
_ROW = {"owner": r"kueue\.x-k8s\.io/Workload", "name": r"owner-name ~ \w+-(.+)-[0-9a-f]{5}"}
_NO_QUEUE = "Inadmissible|Misconfigured|Suspended"
_NO_ROOM = r"Pending|WaitingFor\w+|NoMatchingFlavor|ExceedsMaxQuota|TopologyPlacementFailed"
# Only a person can have such a Workload queued again.
_DEACTIVATED = r"\w*: .*The workload is deactivated"
_STOP = r"(Workload\w+|StoppedByKueue|NotAdmitted|NoMatchingWorkload): "
_PREEMPTION = Meaning("preempted", "kueue-preemption")
_EVICTION = Meaning("evicted", "kueue-eviction")
_TIME_LIMIT = Meaning("deadline", "queue-time-limit")

KUEUE = System(
    workloads=[
        {**_ROW, "kind": "jobset", "when": "owner-name ~ (jobset|trainjob)-.+"},
        {**_ROW, "kind": r"owner-name ~ (\w*job)-.+"},
    ],
    owners=[
        OwnerKind(
            kind="kueue.x-k8s.io/Workload",
            is_queue=True,
            states={
                "QuotaReserved=False": "queued",
                "QuotaReserved|Admitted": "admitted",
                "Evicted": "evicted",
                "Requeued": "requeued",
            },
        )
    ],
    events={
        f"Workload ({_NO_QUEUE}|{_NO_ROOM}):": "queued",
        r"Workload (QuotaReserved|Admitted):|\w+ Started: Admitted by": "admitted",
        r"Workload (EvictedDueTo\w+|Preempted):": "evicted",
        r"\w*Job\w* Stopped: (Not admitted|No matching W|[Mm]issing [Ww]|Workload is del)": (
            "suspended"
        ),
        r"\w*Job\w* Stopped:": "evicted",
    },
    refinements=[
        ("evicted", r"\w*Preempted:|\w*: Preempted", "preempted"),
        ("evicted", f"{_DEACTIVATED} due to exceeding the maximum execution time", "timed-out"),
        ("evicted", r"\w*DueToMaximumExecutionTimeExceeded:", "timed-out"),
        ("evicted", f"{_DEACTIVATED} due to .*(?i:admission ?check)", "refused"),
        ("evicted", r"\w*DeactivatedDueToAdmissionCheck:", "refused"),
        ("evicted", rf"{_DEACTIVATED} due to|\w*DeactivatedDueTo", "deactivated"),
        ("evicted", rf"{_DEACTIVATED}|\w*Deactivated:", "aborted"),
    ],
    queue_events=["Stopped"],
    queue_stops={
        "preempted": _PREEMPTION,
        "evicted": _EVICTION,
        "deactivated": _EVICTION,
        "timed-out": _TIME_LIMIT,
    },
    pod_events=[
        EventPattern("Stopped", "^Preempted", _PREEMPTION),
        EventPattern("Stopped", "maximum execution time", _TIME_LIMIT),
        EventPattern("Stopped", "(?i)workload|queue|PodsReady|admission", _EVICTION),
    ],
    disruption="TerminationTarget",
    disruptions={
        f"{_STOP}.*maximum execution time": _TIME_LIMIT,
        f"(?={_STOP}).*Preempted": _PREEMPTION,
        _STOP: _EVICTION,
    },
    advice={
        _NO_QUEUE: "Its queue is missing or takes no work, so waiting will not help. Check the "
        "job's label kueue.x-k8s.io/queue-name against: kubectl get localqueues,clusterqueues "
        "-n {namespace}",
        "ExceedsMaxQuota|NoMatchingFlavor": "Its queue can never hold it, so waiting will not "
        "help. Lower its requests, change its selectors, or use another queue.",
    },
)
