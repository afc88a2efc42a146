"""Kubeflow's training operator 1.x, its forerunners, and the MPI operator.

https://github.com/kubeflow/trainer/tree/4445c12aa62e4345b0c2c6ac9b215a70eca46ed7/pkg/controller.v1
https://github.com/kubeflow/mpi-operator/blob/caa3c47fc42eb762635f78045ec0fcd1a89eb038/pkg/controller/mpi_job_controller.go
"""

from afterpod.history.systems.definitions import SUSPENSION, OwnerKind, System, labels

_KINDS = ("TFJob", "PyTorchJob", "MPIJob", "XGBoostJob", "PaddleJob", "JAXJob", "MXJob")
_LABEL = "training.kubeflow.org"
_ROW = {
    "owner": r"kubeflow\.org/\w+Job",
    "uid": "owner-uid",
    "role": labels(
        f"{_LABEL}/replica-type", "replica-type", "tf-replica-type", "pytorch-replica-type",
        f"{_LABEL}/job-role", "job-role", "tf-job-role",
    ),
    "index": labels(
        f"{_LABEL}/replica-index", "replica-index", "tf-replica-index", "pytorch-replica-index"
    ),
}  # fmt: skip

KUBEFLOW = System(
    kinds=[kind.lower() for kind in _KINDS],
    workloads=[
        {**_ROW, "kind": "owner-kind", "name": "owner-name"},
        {  # its launcher belongs to a Job
            **_ROW,
            "when": f"label:{_LABEL}/operator-name ~ mpi-operator",
            "kind": "mpijob",
            "name": f"label:{_LABEL}/job-name",
        },
        {
            **_ROW,
            "kind": [rf"label:{_LABEL}/operator-name ~ (\w+)-controller", "kubeflow"],
            "name": f"label:{_LABEL}/job-name",
        },
        {**_ROW, "kind": "tfjob", "name": labels("tf-job-name", "tf_job_name")},
        {**_ROW, "kind": "pytorchjob", "name": "label:pytorch-job-name"},
    ],
    owners=[
        OwnerKind(
            kind=f"kubeflow.org/{kind}",
            initial="running",  # no status is saved while its pods are refused
            ended="completionTime",
            states={
                "Created|Running": "running",
                "Restarting": "restarting",
                "Succeeded": "succeeded",
                "Failed": "failed",
                **SUSPENSION,
            },
        )
        for kind in _KINDS
    ],
    events={
        r"\w+ FailedCreate(Pod|Service):|MPIJob ErrResourceExists:": "blocked",
        r"MPIJob MPIJobFailed: \w+ pod created failed": "blocked",
        r"\w+ (\w*JobSucceeded|mpijobsSucceeded):": "succeeded",
        # The MPI operator passes on the reason of its launcher's Job.
        r"\w+ \w*JobFailed:|MPIJob (BackoffLimitExceeded|DeadlineExceeded)\b": "failed",
        r"\w+ \w*JobSuspended:": "suspended",
        r"\w+ \w*JobResumed:": "running",
        r"\w+ (\w*JobFailedValidation|Invalid\w+JobSpec):|MPIJob ValidationError:": "refused",
    },
    refinements=[
        ("failed", "MPIJobEvicted:", "restarting"),
        ("failed", ".*longer than specified deadline", "timed-out"),
        ("failed", ".*reached the specified backoff limit", "gave-up"),
        ("failed", r"\w*FailedValidation:|Invalid\w+Spec:", "refused"),
    ],
    chiefs=("chief", "master", "launcher"),
)
