"""GitHub's runners under Actions Runner Controller. Their script turns most failures into exit 0.

https://github.com/actions/runner/blob/258d6c857db3519913f7deb6004b60172f8043ae/src/Misc/layoutroot/run-helper.sh.template
https://github.com/actions/runner/blob/258d6c857db3519913f7deb6004b60172f8043ae/src/Runner.Listener/JobDispatcher.cs
"""

from afterpod.history.systems.definitions import System
from afterpod.records import ResultRule

_JOB = "Job .{1,500} completed with result:"

GITHUB = System(
    kinds=["github"],
    workloads=[
        {
            "kind": "github",
            "owner": r"actions\.github\.com/EphemeralRunner",
            "name": "owner-name",
            "role": "owner-kind ~ Ephemeral(Runner)",
        },
        # In its Kubernetes mode, a runner starts a pod for the job, and deletes it afterwards.
        {
            "kind": "github",
            "when": "pod-name ~ .*-workflow",
            "name": "label:runner-pod",
            "role": "pod-name ~ .*-(workflow)",
        },
    ],
    results=[
        ResultRule(
            name="GitHub runner's job",
            workload="(github|ephemeralrunner)/.*",
            container="runner",
            deletes_pod=True,  # an idle one, and one that GitHub has let go before it exits
            lines=[
                {
                    f"{_JOB} (Succeeded|Skipped)": "succeeded",
                    f"{_JOB} (Failed|Abandoned)": "error",
                    f"{_JOB} Canceled": "deleted",
                },
                {
                    "Running job: ": "unfinished",
                    "Runner listener exit with (terminated|Session Conflict) error": "error",
                    r"Exiting with unknown error code: (?P<status>\d+)": "status",
                },
                {"Listening for Jobs|Runner listener exit with 0 return code": "succeeded"},  # idle
            ],
        )
    ],
    sidecars=lambda names, _: names - {"runner"} if "runner" in names else set(),
    leader="runner",
    elastic_role="workflow",
)
