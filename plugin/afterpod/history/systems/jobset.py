"""JobSet, and Kubeflow's Trainer, whose TrainJob makes a JobSet of its own name.

https://github.com/kubernetes-sigs/jobset/blob/08dfbdfd682714a9ab929633eca8dc95315187e7/pkg/constants/constants.go
https://github.com/kubeflow/trainer/blob/8c0f5059bd51ec3ba6d6a6a7b2e1471de7bc13b3/pkg/controller/trainjob_controller.go
"""

from afterpod.history.systems.definitions import (
    COMPLETION_INDEX,
    SUSPENSION,
    OwnerKind,
    System,
    labels_or_annotations,
    named_by_owner,
)

_ROW = {
    "kind": "jobset",
    "name": labels_or_annotations("jobset.sigs.k8s.io/jobset-name"),
    "uid": "label:jobset.sigs.k8s.io/jobset-uid",
    "role": labels_or_annotations("jobset.sigs.k8s.io/replicatedjob-name"),
    "attempt": labels_or_annotations("jobset.sigs.k8s.io/restart-attempt"),
}
_INDEX = labels_or_annotations("jobset.sigs.k8s.io/job-index")

JOBSET = System(
    kinds=["jobset"],
    aliases={"trainjob": "jobset"},
    workloads=[
        # Several Jobs in one role: each is a replica.
        {
            **_ROW,
            "when": "label:jobset.sigs.k8s.io/replicatedjob-replicas ~ (?!1$).+",
            "index": _INDEX,
        },
        # One Job, as Trainer makes it: each of its pods is a replica.
        {**_ROW, "index": [f"{_INDEX[0]} ~ [1-9].*", COMPLETION_INDEX, *_INDEX]},
        named_by_owner("jobset", "TrainJob"),
    ],
    owners=[
        OwnerKind(
            kind="jobset.x-k8s.io/JobSet",
            initial="running",
            states={"Completed": "succeeded", "Failed": "failed", **SUSPENSION},
        ),
        OwnerKind(
            kind="trainer.kubeflow.org/TrainJob",
            initial="running",
            states={
                "Complete": "succeeded",
                "Failed": "failed",
                "Created=False": "pending",
                **SUSPENSION,
            },
        ),
    ],
    events={
        r"(JobSet|TrainJob) \w+CreationFailed:": "blocked",
        "TrainJob TrainingRuntimeNotSupported:": "refused",
        "JobSet AllJobsCompleted:": "succeeded",
        "JobSet (ReachedMaxRestarts|FailedJobs|FailJobSetFailurePolicyAction):": "failed",
        r"JobSet (Restart\w+|DefaultFailurePolicy|FailurePolicy_\w*):": "restarting",
        "JobSet SuspendedJobs:": "suspended",
        "JobSet ResumeJobs:": "running",
    },
    refinements=[("failed", "TrainingRuntimeNotSupported:", "refused")],
    failed_child=r"\(first failed job: (\S+)\)",
    namesake="TrainJob",
)
