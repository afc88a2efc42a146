import logging

from afterpod.cli.query_flags import reading_verb, write
from afterpod.query.model import Scope, Target
from afterpod.query.service import QueryService
from afterpod.render.terminal import as_json

log = logging.getLogger("afterpod")


@reading_verb(needs_target=True, default_format="yaml")
def command(service: QueryService, scope: Scope, target: Target, output: str) -> None:
    """Print a pod's spec, for `kubectl create -f -` to run it again.

    It is kept only for pods with the annotation afterpod/keep-spec: "true". For a workload, it is
    that of the pod which `why` points to; choose another with --index, --role or its name.
    """
    spec = service.spec(target, scope)
    if spec.pod != target.name:
        log.info("this is the spec of pod %s", spec.pod)
    for place in spec.masked:
        log.warning("masked, so fill it in before you create the pod: %s", place)
    write(as_json(spec.manifest, indent=2))
