"""Airflow's KubernetesPodOperator and KubernetesExecutor."""

from afterpod.history.systems.definitions import System, labels, labels_or_annotations
from afterpod.records import ResultRule


def _sidecars(names: set[str], signalled: set[str]) -> set[str]:
    """With one of these in its pod, Airflow goes by the container `base` alone."""
    known = names & {"airflow-xcom-sidecar", "istio-proxy"}
    return names - {"base"} if known and "base" in names else known


AIRFLOW = System(
    kinds=["airflow"],
    workloads=[
        {
            "kind": "airflow",
            "when": labels("kubernetes_executor", "kubernetes_pod_operator"),
            "name": ["annotation:dag_id", "label:dag_id"],  # the label is cut to 63 characters
            "run": "label:run_id",
            "role": ["annotation:task_id", "label:task_id"],
            "index": labels_or_annotations("map_index"),
            "attempt": labels_or_annotations("try_number"),
        }
    ],
    results=[
        # The executor's pod exits with 0 once it has recorded the task's state, whichever it is.
        ResultRule(
            name="Airflow task",
            label="kubernetes_executor",
            container="base",
            lines={
                "Marking task as (FAILED|UP_FOR_RETRY)": "error",
                "Marking task as (SUCCESS|SKIPPED|UP_FOR_RESCHEDULE)": "succeeded",
                r"Task exited with return code (?P<status>-\d+)": "status",
                "Pausing task as DEFERRED": "succeeded",
                r"(?i)final_state\W+(\w+\.)?(failed|up_for_retry)": "error",
                r"(?i)final_state\W+(\w+\.)?(success|skipped|deferred|up_for_resch)": "succeeded",
            },
        )
    ],
    sidecars=_sidecars,
    deletion="airflow-deletion",
    retries_roles=True,
    has_no_owner=True,
)
