"""Dagster, whose run and step workers exit with 0 once they have recorded a failure.

https://github.com/dagster-io/dagster/issues/6276
"""

from afterpod.history.systems.definitions import System, labels
from afterpod.records import ResultRule


def _event(types: str) -> str:
    """As the console logger prints an event's type, or the JSON logger."""
    return rf'(?: - |"event_type_value": ")({types})(?: - .*|")'


DAGSTER = System(
    kinds=["dagster"],
    workloads=[
        {
            "kind": "dagster",
            "name": "label:dagster/run-id",
            "uid": "label:dagster/run-id",
            "role": labels("dagster/op", "app.kubernetes.io/component"),
            "attempt": r"owner-name ~ dagster-step-[0-9a-f]{32}-(\d+)",
        }
    ],
    results=[
        ResultRule(
            name="Dagster run",
            label="dagster/run-id",
            pod="dagster-run-.*",
            lines={
                _event("(RUN|PIPELINE)_SUCCESS"): "succeeded",
                _event("(RUN|PIPELINE)_FAILURE"): "error",
                _event("(RUN|PIPELINE)_CANCELED"): "deleted",
            },
        ),
        ResultRule(
            name="Dagster step",
            label="app.kubernetes.io/component=step_worker",
            lines={
                _event("STEP_SUCCESS|STEP_SKIPPED"): "succeeded",
                _event("STEP_FAILURE|STEP_UP_FOR_RETRY|RESOURCE_INIT_FAILURE"): "error",
            },
        ),
    ],
    leader="run_worker",
    retries_roles=True,
)
