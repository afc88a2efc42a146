"""Prefect's Kubernetes worker, whose pod exits with 0 when the flow fails.

https://github.com/PrefectHQ/prefect/issues/22242
https://github.com/PrefectHQ/prefect/blob/ce79dd3d6cfa2b7337265498210dbc4d25bcdc98/src/prefect/runner/_flow_run_executor.py
"""

from afterpod.history.systems.definitions import System
from afterpod.records import ResultRule

# A subflow prints this too, but before its parent. A state with a name of its own gives its type.
_STATE = "Flow run '.{1,300}' - Finished in state"
_EXITED = "Process (?:for flow run '.{1,300}' )?exited with status code:"

PREFECT = System(
    workloads=[
        {
            "kind": "prefect",
            "name": "label:prefect.io/flow-run-name",
            "uid": ["owner-uid", "label:prefect.io/flow-run-id"],
        }
    ],
    results=[
        ResultRule(
            name="Prefect flow run",
            container="prefect-job",
            lines=[
                {
                    rf"{_STATE} (Completed\(|.*type=COMPLETED)": "succeeded",
                    rf"{_STATE} TimedOut\(.*": "deadline",
                    rf"{_STATE} Cancell.*": "deleted",
                    rf"{_STATE} (Failed\(|Crashed\(|.*type=(FAILED|CRASHED)).*": "error",
                    rf"{_EXITED} -15\b": "deleted",
                    rf"{_EXITED} (?P<status>-\d+)": "status",
                },
                {rf"{_EXITED} (?P<status>[1-9]\d*)": "status"},
            ],
        )
    ],
)
