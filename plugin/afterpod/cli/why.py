from afterpod.cli.query_flags import format_report, reading_verb, write
from afterpod.query.model import Scope, Target
from afterpod.query.service import QueryService


@reading_verb(needs_target=True, formats=("json", "html"))
def command(service: QueryService, scope: Scope, target: Target, output: str) -> None:
    """Say how a pod or a workload ended, and why.

    TARGET is a pod's name, a uid, or KIND/NAME such as job/train or tfjob/mnist. A pod's name
    covers all pods that have had it, and a workload's name means its newest run.
    """
    write(format_report(service.why(target, scope, details=output == "html"), output))
