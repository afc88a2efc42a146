"""`--from`: lets a reading verb answer from saved files, through a temporary archive."""

import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
from click.core import ParameterSource

from afterpod.cli.import_ import import_for_reading
from afterpod.cli.query_source import open_service
from afterpod.query.model import Target
from afterpod.query.service import QueryService
from afterpod.runtime.errors import AfterpodError, UsageError


def answer_from(
    paths: tuple[Path, ...],
    target: Target | None,
    answer: Callable[[QueryService, Target | None], None],
) -> None:
    context = click.get_current_context()
    if context.params.get("follow"):
        raise UsageError("--follow cannot be used with --from, since saved files do not grow")
    if context.get_parameter_source("server") is ParameterSource.COMMANDLINE:
        raise UsageError("give either --from or --server")
    # So that the temporary copies of the user's logs are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="afterpod-") as folder:
        archive = Path(folder, "archive")
        pods = import_for_reading(paths, archive)
        # With no status, nothing says which pod failed.
        if pods and not target and context.info_name != "ls":
            if len(pods) > 1:
                raise UsageError(f"these are several pods' logs; name one of: {', '.join(pods)}")
            target = Target.parse(pods[0])
        try:
            answer(open_service([archive]), target)
        except AfterpodError as error:
            error.args = (str(error).replace(str(archive), ", ".join(map(str, paths))),)
            raise
