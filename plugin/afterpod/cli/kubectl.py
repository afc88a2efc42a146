"""`kubectl afterpod`: runs a verb on a local archive if one is named, or else in the cluster."""

import os
import shlex
import signal
import sys
from functools import partial

import click

from afterpod.cli import kubectl_arguments
from afterpod.cli.kubectl_arguments import KUBECTL_FLAGS, RELEASE_FLAG
from afterpod.cli.main import afterpod, exit_with
from afterpod.query.service import QueryService
from afterpod.remote.exec_client import ExecClient
from afterpod.remote.release import find_release
from afterpod.remote.router import QUERY_VERBS, REMOTE_VERBS, Invocation, route
from afterpod.remote.sources import api_service, cluster_service

NAME = "kubectl afterpod"

_HELP = f"""\
Without --archive, --server or their variables, {", ".join(REMOTE_VERBS)} use the archive in the
cluster: through its API where that is served, and otherwise through `kubectl exec`.
ui uses the API only. They then also take kubectl's {", ".join(KUBECTL_FLAGS)}, and
{RELEASE_FLAG} NAMESPACE[/NAME] (or AFTERPOD_RELEASE) to choose the installation."""


def _is_local(given: kubectl_arguments.Arguments) -> bool:
    if given.verb not in (*REMOTE_VERBS, "ui") or given.flags & {"-h", "--help"}:
        return True
    # A local config file can only refer to a local archive.
    is_in_environment = any(
        os.environ.get(f"AFTERPOD_{n}") for n in ("ARCHIVE", "CONFIG", "SERVER")
    )
    return bool(given.flags & {"--archive", "--config", "--from", "--server"} or is_in_environment)


def _run_ui(given: kubectl_arguments.Arguments) -> None:
    _ = given.values  # reports a usage error before the cluster is contacted
    service = api_service(given.for_kubectl, given.release)
    afterpod(["ui", *given.for_verb], prog_name=NAME, obj=service)


def _run_on(given: kubectl_arguments.Arguments, service: QueryService) -> int:
    try:
        afterpod([given.verb or "", *given.for_verb], prog_name=NAME, obj=service)
    except SystemExit as ending:
        if (code := int(ending.code or 0)) > 128:  # a signal
            raise
    return code


def _run(words: list[str]) -> int:
    given = kubectl_arguments.parse(words)
    if _is_local(given):
        afterpod.epilog = _HELP
        afterpod(words, prog_name=NAME)
    assert given.verb
    if given.verb == "ui":
        _run_ui(given)
    # Parsed first, so that a usage error is reported before the cluster is contacted.
    invocation = Invocation(given.verb, given.for_verb, given.values, partial(_run_on, given))
    assert afterpod.callback
    afterpod.callback()  # sets up the log, as before any verb
    if given.verb in QUERY_VERBS and (
        service := cluster_service(given.for_kubectl, given.release, given.verb)
    ):
        afterpod([given.verb, *given.for_verb], prog_name=NAME, obj=service)
    release = find_release(given.for_kubectl, given.release)
    chosen = [f"{RELEASE_FLAG}={given.release}"] if given.release else []
    invoked_as = shlex.join([*NAME.split(), *given.for_kubectl, *chosen])
    return route(ExecClient(release, invoked_as), invocation)


def main() -> None:
    # So that a temporary copy is removed, and no kubectl is left running.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    words = kubectl_arguments.verb_first(sys.argv[1:])
    try:
        sys.exit(_run(words))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        exit_with(error, words[0])
