"""ClearML's agent, whose pod exits with 0 whatever the task did.

The lines are those of clearml-agent 3.0.3, in `commands/worker.py`.
"""

from afterpod.history.systems.definitions import System, labels
from afterpod.records import ResultRule

WORKLOAD_PREFIX = "clearml/"
INTERRUPTED = (-2, 254)

_ROW = {"kind": "clearml", "owner": "batch/Job", "uid": ["owner-uid", "pod-uid"]}
_DONE = "DONE: Running task '(?P<name>[^']+)'"

CLEARML = System(
    workloads=[
        {
            **_ROW,
            "name": [
                "label:clearml-task-id",
                "owner-name ~ clearml-id-(.+)",
                "pod-name ~ clearml-id-(.+)",
            ],
        },
        {  # an agent with a prefix of its own
            **_ROW,
            "when": labels("CLEARML", "clearml-agent-queue"),
            "name": ["owner-name ~ .*([0-9a-f]{32})", "pod-name ~ .*([0-9a-f]{32})"],
        },
    ],
    results=[
        ResultRule(
            name="ClearML task",
            workload=f"{WORKLOAD_PREFIX}.*",
            tail=50,
            lines=[
                {
                    rf"{_DONE}(, exit status (-2|254)\b| \(user aborted\))": "deleted",
                    rf"{_DONE}, exit status (?P<status>-?\d+)": "status",
                },
                # It has no newline, so it ends the log or runs into the agent's next line.
                {r"^Process failed, exit code (?P<status>-?\d+)(?=Running task '|\Z)": "status"},
                {  # the agent could not run, or was killed before it could report
                    r"^clearml_agent: ERROR: .*|^.*No module named '?clearml_agent.*": "error",
                    r"^.*\d Killed .*clearml_agent.*": "error",
                },
            ],
        )
    ],
)
