from afterpod.cli.query_flags import as_json, reading_verb, write
from afterpod.query import names
from afterpod.query.archives import Archives
from afterpod.query.lookup import find
from afterpod.query.scope import Scope
from afterpod.query.targets import Target
from afterpod.query.why.answer import answer
from afterpod.query.why.timeline import across_pods
from afterpod.query.workload_runs import WorkloadRun, still_active
from afterpod.render.why_text import as_text


def rendered(archives: Archives, run: WorkloadRun, others: list[WorkloadRun], output: str) -> str:
    told = answer(archives, run, others)
    if output == "json":
        return as_json(told, indent=2)
    folded = across_pods(told.timeline, run, told.focus)
    if output == "html":
        from afterpod.render.why_html import as_html  # only now, to keep the others quick

        return as_html(archives, run, told, folded)
    return as_text(told, folded)


def explain(scope: Scope, target: Target, output: str = "text") -> str:
    archives = Archives(scope)
    runs = still_active(find(archives, target).runs, scope.since)
    if not runs:
        raise names.no_match(archives, target)
    return rendered(archives, runs[-1], runs[:-1], output)


@reading_verb(needs_target=True, formats=("json", "html"))
def command(scope: Scope, target: Target, output: str) -> None:
    """Say how a pod or a workload ended, and why.

    TARGET is a pod's name, a uid, or KIND/NAME such as job/train or tfjob/mnist. A pod's name
    covers all pods that bore it, and a workload's name means its newest run.
    """
    write(explain(scope, target, output))
