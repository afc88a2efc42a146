"""GitLab's runner. Its containers only run shells, so it deletes a running pod after every job.

Each stage's script ends by printing its exit code:
https://github.com/gitlabhq/gitlab-runner/blob/d79f3e7b89abceace75e2425bfe92b84ea059933/shells/bash.go
"""

from afterpod.history.systems.definitions import System
from afterpod.records import ResultRule

_SCRIPT = r"step_\w+|build_script"
_PREPARATION = "prepare_script|get_sources|restore_cache|download_artifacts"
_ANY, _FAILURE = r"(?P<status>\d+)", r"(?P<status>[1-9]\d*)"


def _exit(code: str, stages: str) -> str:
    return rf'"command_exit_code": {code}, "script": "[^"]*\b({stages})(\.ps1)?"'


GITLAB = System(
    kinds=["gitlab"],
    workloads=[{"kind": "gitlab", "name": "annotation:job.runner.gitlab.com/id", "uid": "pod-uid"}],
    results=[
        ResultRule(
            name="GitLab job",
            workload="gitlab/.*",
            container="build|helper",
            deletes_pod=True,
            timeout="job.runner.gitlab.com/timeout",
            lines=[
                {
                    _exit("143", _SCRIPT): "deleted",  # the runner signals a cancelled job's script
                    _exit(_ANY, _SCRIPT): "status",
                    _exit(_FAILURE, "upload_artifacts_on_success"): "status",
                },
                {_exit(r"\d+", "after_script"): "unknown"},  # it has pushed the result out of reach
                {  # these stages can be tried again
                    _exit(_FAILURE, _PREPARATION): "status",
                    _exit("0", _PREPARATION): "unfinished",
                    rf'^\{{"script": "[^"]*\b({_SCRIPT})': "unfinished",
                },
            ],
        )
    ],
    helpers="helper",
    sidecars=lambda names, _: names - {"build", "helper"} if "build" in names else set(),
)
