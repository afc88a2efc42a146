"""`kubectl afterpod`: runs a verb on a local archive if one is named, or else in the cluster."""

import os
import shlex
import signal
import sys
from contextlib import ExitStack

import click

from afterpod.cli import kubectl_arguments
from afterpod.cli.kubectl_arguments import KUBECTL_FLAGS, RELEASE_FLAG, Arguments
from afterpod.cli.main import afterpod, exit_with
from afterpod.query.service import QueryService
from afterpod.remote import admin_verbs
from afterpod.remote.exec_client import ExecClient
from afterpod.remote.exec_service import ExecService
from afterpod.remote.release import find_release
from afterpod.remote.sources import api_service, cluster_service

QUERY_VERBS = ("why", "logs", "events", "ls", "report", "wait", "spec")
REMOTE_VERBS = (*QUERY_VERBS, "doctor", "usage", "verify", "purge")
NAME = "kubectl afterpod"

_HELP = f"""\
Without --archive, --server or their variables, {", ".join(REMOTE_VERBS)} use the archive in the
cluster: through its API where that is served, and otherwise through `kubectl exec`.
ui uses the API only. They then also take kubectl's {", ".join(KUBECTL_FLAGS)}, and
{RELEASE_FLAG} NAMESPACE[/NAME] (or AFTERPOD_RELEASE) to choose the installation."""


def _is_local(given: Arguments) -> bool:
    if given.verb not in (*REMOTE_VERBS, "ui") or given.flags & {"-h", "--help"}:
        return True
    # A local config file can only refer to a local archive.
    is_in_environment = any(
        os.environ.get(f"AFTERPOD_{n}") for n in ("ARCHIVE", "CONFIG", "SERVER")
    )
    return bool(given.flags & {"--archive", "--config", "--from", "--server"} or is_in_environment)


def _exec_client(given: Arguments) -> ExecClient:
    chosen = [f"{RELEASE_FLAG}={given.release}"] if given.release else []
    invoked_as = shlex.join([*NAME.split(), *given.for_kubectl, *chosen])
    return ExecClient(find_release(given.for_kubectl, given.release), invoked_as)


def _needs_logs(given: Arguments) -> bool:
    """`ls` reads logs only where it shows errors."""
    if given.verb == "ls":
        return any(map(given.values.get, ("failed", "blame"))) or given.values["output"] != "text"
    return given.verb != "events"


def _service(given: Arguments, cleanup: ExitStack) -> QueryService:
    if given.verb == "ui":
        return api_service(given.for_kubectl, given.release)
    served = cluster_service(
        given.for_kubectl, given.release, can_exec=True, needs_logs=_needs_logs(given)
    )
    return served or ExecService(_exec_client(given), cleanup)


def _run(words: list[str]) -> int:
    given = kubectl_arguments.parse(words)
    if _is_local(given):
        afterpod.epilog = _HELP
        afterpod(words, prog_name=NAME)
    # Either way, a usage error is reported before the cluster is contacted.
    if given.verb in (*QUERY_VERBS, "ui"):
        with ExitStack() as cleanup:
            words = [given.verb, *given.for_verb]
            afterpod(words, prog_name=NAME, obj=lambda: _service(given, cleanup))
    values = given.values
    assert afterpod.callback
    afterpod.callback()  # sets up the log, as before any verb
    if given.verb == "doctor":
        return admin_verbs.doctor(_exec_client(given), given.for_verb, values)
    return admin_verbs.in_every_archive(_exec_client(given), words[0], given.for_verb, values)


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
