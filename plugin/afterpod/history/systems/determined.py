"""Determined. Before 0.34 it names its pods exp-N-trial-N-<rank>-<task id>.<attempt>-<words>.

https://github.com/determined-ai/determined/blob/c1e9c6d7b821ef246d612bb9922f7fb1b58dcf2e/master/internal/rm/kubernetesrm/spec.go
"""

from afterpod.history.systems.definitions import COMPLETION_INDEX, UUID, System

_TRIAL = r"exp-\d+-trial-\d+"
_TASK = [
    "label:determined.ai/task_id",
    rf"label:determined ~ (.*{UUID})(?:\.\d+)?",
    rf"pod-name ~ {_TRIAL}-\d+-((?:\d+\.)?{UUID})\.\d+-.*",
]

DETERMINED = System(
    workloads=[
        {
            "kind": "determined",
            "name": _TASK,
            "uid": _TASK,  # a task id is never used again
            "role": "label:determined.ai/task_type",
            "index": [rf"pod-name ~ {_TRIAL}-(?:rank-)?(\d+)-.*", COMPLETION_INDEX],
            "attempt": [
                r"owner-name ~ .*-attempt-(\d+)",
                r"label:determined.ai/allocation_id ~ .*\.(\d+)",
                r"label:determined ~ .*\.(\d+)",
                rf"pod-name ~ .*{UUID}\.(\d+)-.*",
            ],
        }
    ],
    name_parts={"experiment": "exp-{}-"},
    hints={r"determined/(\d+)\.": r"A refused Job does not carry its task id: try experiment/\1."},
)
