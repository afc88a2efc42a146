"""Finds the run that a URL names, and the other runs of its name."""

from dataclasses import replace
from typing import NamedTuple

from afterpod.query.model import Answer, NotFoundError, OtherRun, PodAnswer, Report, Target
from afterpod.query.service import QueryService
from afterpod.server.ui.typed_times import typed_time
from afterpod.server.ui.urls import Parameters, RunLinks

RUNS_PER_PAGE = 30


class FoundRun(NamedTuple):
    report: Report
    links: RunLinks

    @property
    def target(self) -> Target:
        """It goes on selecting this run when another gets its name."""
        return Target(self.links.run) if self.links.run else Target.parse(self.links.target)


def _found(report: Report, named: Target) -> FoundRun:
    answer = report.answer
    is_one_pod = answer.target.startswith("pod/") and len(answer.pods) == 1
    uid = answer.pods[0].uid if is_one_pod else answer.uid
    uid = None if uid == named.name else uid
    return FoundRun(report, RunLinks(str(named), answer.namespace, answer.cluster, uid))


def find_run(service: QueryService, parameters: Parameters, details: bool = False) -> FoundRun:
    named, run = parameters.target, parameters["run"]
    report = service.why(Target(run) if run else named, parameters.scope, details=details)
    return _found(report, named)


def find_pod(answer: Answer, name_or_uid: str) -> PodAnswer | None:
    if not name_or_uid:
        return None
    for pod in reversed(answer.pods):
        if name_or_uid in (pod.uid, pod.pod):
            return pod
    raise NotFoundError(f"this run of {answer.target} has no pod {name_or_uid}")


def _failure_of(pod: PodAnswer | None) -> object:
    return pod and (pod.cause or pod.trouble, pod.diagnosis.line if pod.diagnosis else pod.message)


def run_to_explain(service: QueryService, parameters: Parameters) -> FoundRun:
    """Explain the run or, if that would not lead with the failure of `pod`, that pod."""
    named, scope, run = parameters.target, parameters.scope, parameters["run"]
    # Only by its name is a run compared with the earlier ones.
    if run and named.kind and all(each.uid == run for each in service.runs(named, scope, 1)):
        found = _found(service.why(named, scope, details=True), named)
        if found.links.run != run:
            found = find_run(service, parameters, details=True)
    else:
        found = find_run(service, parameters, details=True)
    answer = found.report.answer
    pod = find_pod(answer, parameters["pod"])
    focus = next((each for each in answer.pods if each.uid == answer.focus), None)
    if pod and (answer.cause == "succeeded" or _failure_of(pod) != _failure_of(focus)):
        own = Target(pod.uid or pod.pod)
        return _found(service.why(own, found.links.scope, details=True), own)
    return found


def other_runs(service: QueryService, parameters: Parameters, found: FoundRun) -> dict[str, object]:
    """Give the template one page of the runs of the name, and a later one worth knowing of."""
    answer, named = found.report.answer, parameters.target
    name = named if named.kind and not parameters["pod"] else Target.parse(answer.target)
    links, own = replace(found.links, target=str(name)), {answer.uid, *(p.uid for p in answer.pods)}
    runs = newest = service.runs(name, links.scope, RUNS_PER_PAGE + 1)
    if until := parameters.parsed("runs_until", typed_time):
        runs = service.runs(name, replace(links.scope, until=until), RUNS_PER_PAGE + 1)
    began = min((pod.created for pod in answer.pods), default=None)
    began = max((run.began for run in newest if run.uid in own), default=began)
    later = [run for run in newest if began and run.began > began and run.uid not in own]
    elsewhere: list[OtherRun] = [
        run
        for run in answer.other_runs
        if not newest or (run.namespace, run.cluster) != (answer.namespace, answer.cluster)
    ]
    return {
        "run_links": links,
        "runs": [(run, run.uid in own) for run in (*runs[:RUNS_PER_PAGE], *elsewhere)],
        "earlier_runs": runs[RUNS_PER_PAGE:] and links.why(runs_until=runs[-1].began),
        "later_run": next((run for run in later if run.cause == "succeeded"), later and later[0]),
    }
