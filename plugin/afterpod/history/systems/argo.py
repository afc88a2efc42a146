"""Argo Workflows.

https://github.com/argoproj/argo-workflows/blob/f016ad89eb269d282aec06dc491c29f396a38df4/workflow/controller/operator.go
"""

from afterpod.history.systems.definitions import OwnerKind, System

_NODE = "annotation:workflows.argoproj.io/node-name"


def _sidecars(names: set[str], signalled: set[str]) -> set[str]:
    """Argo kills them when `main` has ended."""
    return signalled - {"main", "wait"} if "main" in names else set()


ARGO = System(
    kinds=["workflow"],
    aliases={"wf": "workflow"},
    workloads=[
        {
            "kind": "workflow",
            "owner": r"argoproj\.io/Workflow",
            "name": ["owner-name", "label:workflows.argoproj.io/workflow"],
            "uid": "owner-uid",
            # The last step of a path such as wf[0].train(0:lr=0.1)(2), without its parameters.
            "role": rf"{_NODE} ~ (?:[^.()]+(?:\([^()]*\))*\.)*([\w-]+)(?:\([^()]*\))*",
            "attempt": rf"{_NODE} ~ .*\((\d+)\)",
        }
    ],
    owners=[
        OwnerKind(
            kind="argoproj.io/Workflow",
            phase="phase",
            message="message",
            time="finishedAt",
            refusals="nodes",  # a step waits for a quota with no Event
            states={
                "Pending": "pending",
                "Running": "running",
                "Succeeded": "succeeded",
                "Failed|Error": "failed",
                "Refused": "blocked",
            },
        )
    ],
    events={  # WorkflowTimedOut is about one pass of the controller, and ends nothing
        "Workflow WorkflowSucceeded:": "succeeded",
        "Workflow WorkflowFailed:": "failed",
        "Workflow WorkflowRunning:": "running",
    },
    refinements=[
        ("failed", r".*exceeded its deadline|\w*: Max duration limit exceeded", "timed-out"),
        ("failed", r"\w*: Stopped with strategy", "aborted"),
        ("failed", ".*(invalid spec|cannot unmarshall spec)", "refused"),
    ],
    helpers="wait",
    sidecars=_sidecars,
    retries_roles=True,
)
