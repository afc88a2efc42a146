"""The custom resources whose status afterpod records, and what each status means.

A row's keys are the fields of `OwnerKind`, also in a config file. Paths are relative to `.status`.
"""

import json
import re
from typing import Annotated, Any

import msgspec

from afterpod.records import OwnerState
from afterpod.runtime.settings import regular_expression

_GroupKind = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9][a-z0-9.-]*/[A-Z][A-Za-z0-9]*$")]


class OwnerKind(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: _GroupKind
    # By a pattern for the phase, a true condition's type, or `TYPE=False`. The first match wins.
    states: dict[str, OwnerState] = {}
    initial: OwnerState | None = None  # for a kind that reports nothing until it ends
    phase: str | None = None  # several paths, joined by `/`, give values joined in the same way
    reason: str | None = None
    message: str | None = None
    time: str | None = None
    ignore: str | None = None  # a pattern for the messages of conditions that mean nothing
    ray_cluster: str | None = None  # the name of the RayCluster that holds its pods
    is_queue: bool = False  # it queues another object, and belongs to that object's workload

    @property
    def group(self) -> str:
        return self.kind.partition("/")[0]

    def state_of(self, status: str) -> OwnerState | None:
        return next((v for key, v in self.states.items() if re.fullmatch(key, status)), None)


# Volcano says this of healthy jobs too. A real reason follows a semicolon.
GANG_NOT_READY = r"[^;]*pod group is not ready[^;]*"

_SUSPENSION = {"Suspended": "suspended", "Suspended=False": "running"}
_KUBEFLOW_KINDS = ("TFJob", "PyTorchJob", "MPIJob", "XGBoostJob", "PaddleJob", "JAXJob", "MXJob")

TABLE: list[dict[str, Any]] = [
    {
        # https://github.com/volcano-sh/apis/blob/032c8b66ae907d97cf7553d4601c23597900f70e/pkg/apis/batch/v1alpha1/job.go
        "kind": "batch.volcano.sh/Job",
        "phase": "state.phase",
        "reason": "state.reason",
        "message": "state.message",
        "time": "state.lastTransitionTime",
        "states": {
            "Pending": "pending",
            "Running": "running",
            "Restarting": "restarting",
            "Completing|Completed": "succeeded",
            "Aborting|Aborted|Terminating|Terminated": "aborted",
            "Failed": "failed",
        },
    },
    {
        "kind": "scheduling.volcano.sh/PodGroup",
        "is_queue": True,
        "phase": "phase",
        "ignore": GANG_NOT_READY,
        "states": {"Pending|Unschedulable": "queued", "Inqueue|Running": "admitted"},
    },
    *(
        {
            "kind": f"kubeflow.org/{kind}",
            "states": {
                "Created|Running": "running",
                "Restarting": "restarting",
                "Succeeded": "succeeded",
                "Failed": "failed",
                **_SUSPENSION,
            },
        }
        for kind in _KUBEFLOW_KINDS
    ),
    {
        "kind": "trainer.kubeflow.org/TrainJob",
        "initial": "running",
        "states": {
            "Complete": "succeeded",
            "Failed": "failed",
            "Created=False": "pending",
            **_SUSPENSION,
        },
    },
    {
        "kind": "jobset.x-k8s.io/JobSet",
        "initial": "running",
        "states": {"Completed": "succeeded", "Failed": "failed", **_SUSPENSION},
    },
    {
        "kind": "kueue.x-k8s.io/Workload",
        "is_queue": True,
        "states": {
            "QuotaReserved=False": "queued",
            "QuotaReserved|Admitted": "admitted",
            "Evicted": "evicted",
        },
    },
    {
        # https://github.com/ray-project/kuberay/blob/0057210ed5a94e830c864af372577328c3542b44/ray-operator/apis/ray/v1/rayjob_types.go
        "kind": "ray.io/RayJob",
        "phase": "jobDeploymentStatus/jobStatus",
        "reason": "reason",
        "message": "message",
        "time": "endTime",
        "ray_cluster": "rayClusterName",
        "states": {
            "(Complete|Failed)/STOPPED": "aborted",
            "(Complete|Failed)/FAILED": "crashed",
            "Complete.*": "succeeded",
            "Failed.*": "failed",
            "ValidationFailed.*": "refused",
            "Suspend.*": "suspended",
            "Retrying.*": "restarting",
            "(Initializing|Running|Waiting).*": "running",
        },
    },
    {"kind": "leaderworkerset.x-k8s.io/LeaderWorkerSet"},  # a service: it has no ending
    {
        "kind": "sparkoperator.k8s.io/SparkApplication",
        "phase": "applicationState.state",
        "message": "applicationState.errorMessage",
        "time": "terminationTime",
        "states": {
            "COMPLETED": "succeeded",
            "FAILED": "failed",
            "SUSPENDING|SUSPENDED": "suspended",
            # A failed submission is tried again, or else becomes FAILED.
            "SUBMISSION_FAILED|PENDING_RERUN|INVALIDATING": "restarting",
            "SUBMITTED|RUNNING|RESUMING|SUCCEEDING|FAILING": "running",
        },
    },
    {
        "kind": "argoproj.io/Workflow",
        "phase": "phase",
        "message": "message",
        "time": "finishedAt",
        "states": {
            "Pending": "pending",
            "Running": "running",
            "Succeeded": "succeeded",
            "Failed|Error": "failed",
        },
    },
]

BUILT_IN = tuple(msgspec.convert(TABLE, list[OwnerKind]))


def parse_owner_kind(text: str) -> OwnerKind:
    """Parses a user's row. Raises ValueError with a message for the user."""
    try:
        kind = msgspec.convert(json.loads(text), OwnerKind)
    except ValueError as error:
        example = '{"kind": "example.com/Sweep", "states": {"Done": "succeeded"}}'
        raise ValueError(f"{text!r} is not an owner such as {example}: {error}") from None
    for pattern in (*kind.states, kind.ignore or ""):
        regular_expression(pattern)
    return kind
