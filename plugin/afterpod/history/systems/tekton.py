"""Tekton Pipelines.

https://github.com/tektoncd/pipeline/blob/3ee1745ae5b2d9175b11917d7c1935eaad44910c/pkg/reconciler/taskrun/taskrun.go
https://github.com/tektoncd/pipeline/blob/3ee1745ae5b2d9175b11917d7c1935eaad44910c/pkg/entrypoint/entrypointer.go
"""

from afterpod.history.systems.definitions import Meaning, OwnerKind, System, labels

_ROW = {
    "role": labels("tekton.dev/pipelineTask", "tekton.dev/task"),
    "attempt": r"pod-name ~ .*-retry(\d+)",
}
_INVALID = (
    r"(Task|TaskRun|Pipeline)(Validation|Resolution)Failed|Pod(Creation|Admission)Failed"
    r"|CouldntGet(Pipeline|Task)|Invalid(Param|Workspace|TaskRun|Matrix)\w+|Param\w+"
    r"|ObjectParameterMissKeys|PipelineInvalidGraph|RequiredWorkspaceMarkedOptional"
    r"|ResourceVerificationFailed|CreateRunFailed"
)

TEKTON = System(
    kinds=["pipelinerun", "taskrun"],
    aliases={"pr": "pipelinerun", "tr": "taskrun"},
    workloads=[
        {
            **_ROW,
            "kind": "pipelinerun",
            "name": "label:tekton.dev/pipelineRun",
            "uid": "label:tekton.dev/pipelineRunUID",
        },
        {
            **_ROW,
            "kind": "taskrun",
            "owner": r"tekton\.dev/TaskRun",
            "name": ["owner-name", "label:tekton.dev/taskRun"],
            "uid": ["owner-uid", "label:tekton.dev/taskRunUID"],
        },
    ],
    owners=[
        OwnerKind(
            kind=f"tekton.dev/{kind}",
            part_of=parent,
            initial="running",
            states={
                "Succeeded": "succeeded",
                "Succeeded=False": "failed",
                "Succeeded=Unknown": "running",
            },
        )
        for kind, parent in (("PipelineRun", None), ("TaskRun", "PipelineRun"))
    ],
    events={
        "(Task|Pipeline)Run Succeeded:": "succeeded",
        "(Task|Pipeline)Run Failed:": "failed",
        "TaskRun ExceededResourceQuota:": "blocked",
    },
    refinements=[
        ("running", "ExceededResourceQuota:", "blocked"),
        ("running", "(Task|Pipeline)RunPending:", "suspended"),
        # A PipelineRun that times out cancels its TaskRuns.
        ("failed", ".*(failed to finish within|belongs to has timed out)", "timed-out"),
        ("failed", '(TaskRun)?Cancelled:|.*Run "[^"]+" was cancelled', "aborted"),
        ("failed", f"({_INVALID}):|.*failed to create task run pod", "refused"),
    ],
    sidecars=lambda names, _: {name for name in names if name.startswith("sidecar-")},
    steps="step-.*",
    step_results=r'(?=\[\{"key":)(?:.*"key":"Reason","value":"(\w+)")?',
    exit_reasons={
        "TimeoutExceeded": Meaning("deadline", "step-timeout"),
        "Cancelled": Meaning("deleted", "step-cancelled"),
    },
    retries_roles=True,
)
