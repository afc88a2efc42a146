"""Spark, and its operator.

https://github.com/kubeflow/spark-operator/blob/38082f3318e9d33f3e4a940c7cf165df6e40b422/internal/controller/sparkapplication/controller.go
"""

from afterpod.history.systems.definitions import OwnerKind, System, labels, named_by_owner

_EVENT = "SparkApplication SparkApplication"
_ABORTED = "Job aborted due to stage failure.*"
_NOT_SUBMITTED = "failed to run spark-submit: "


def _submission_error(_: str | None, message: str) -> str | None:
    """The operator quotes all that spark-submit printed, with the reason somewhere inside."""
    before, _, thrown = message.partition('Exception in thread "main" ')
    said = thrown.partition("\n")[0].partition(". Received status: ")[0].split(". Message: ", 1)[-1]
    return _NOT_SUBMITTED + said if said and _NOT_SUBMITTED in before else None


SPARK = System(
    kinds=["spark"],
    aliases=dict.fromkeys(["sparkapplication", "sparkapplications", "sparkapp"], "spark"),
    workloads=[
        {
            "kind": "spark",
            "when": "label:spark-app-selector",
            "name": labels("sparkoperator.k8s.io/app-name", "spark-app-name", "spark-app-selector"),
            "uid": "label:spark-app-selector",
            "role": "label:spark-role",
            "index": "label:spark-exec-id",
        },
        named_by_owner("spark", "SparkApplication"),
    ],
    owners=[
        OwnerKind(
            kind="sparkoperator.k8s.io/SparkApplication",
            phase="applicationState.state",
            message="applicationState.errorMessage",
            time="terminationTime",
            states={
                "COMPLETED": "succeeded",
                "FAILED": "failed",
                "SUSPENDING|SUSPENDED": "suspended",
                # A failed submission is tried again, or else becomes FAILED.
                "SUBMISSION_FAILED|PENDING_RERUN|INVALIDATING": "restarting",
                "SUBMITTED|RUNNING|RESUMING|SUCCEEDING|FAILING": "running",
            },
        )
    ],
    events={
        f"{_EVENT}Completed:": "succeeded",
        f"{_EVENT}Failed:": "failed",
        f"{_EVENT}(SubmissionFailed|PendingRerun):": "restarting",
        f"{_EVENT}Suspend": "suspended",
        f"{_EVENT}(Submitted|Resuming):": "running",
    },
    refinements=[("failed", ".*failed to run spark-submit", "refused")],
    reworded=_submission_error,
    adopter="SparkApplication",  # each retry is a new application, with an id of its own
    leader="driver",
    elastic_role="executor",
    # Lost executors are often replaced, so only the line that ends the job counts.
    workers_lost=rf"{_ABORTED}(ExecutorLostFailure|FetchFailed)"
    r"|Max number of executor failures \(\d+\) reached",
    worker_crashed=f"{_ABORTED}Python worker exited unexpectedly",
)
