"""The `afterpod` command. A verb's module is imported only when it runs, for a quick start."""

import gc
import logging
import os
import pkgutil
import signal
import sys
from typing import NoReturn

import click

from afterpod import __version__
from afterpod.render.terminal import printable
from afterpod.runtime.errors import AfterpodError, UsageError

# Each verb's click command, as MODULE:NAME in this package.
VERBS = {
    "run": "daemons:run",
    "filter": "daemons:filter_",
    "import": "import_:command",
    "why": "why:command",
    "logs": "logs:command",
    "events": "events:command",
    "ls": "ls:command",
    "report": "report:command",
    "wait": "wait:command",
    "spec": "spec:command",
    "ui": "ui:command",
    "mcp": "mcp:command",
    "serve": "serve:command",
    "demo": "demo:command",
    "doctor": "doctor:command",
    "usage": "usage:command",
    "verify": "maintenance:verify",
    "purge": "maintenance:purge",
}
# Only the chart's pods run these, so --help leaves them out.
_ALL_VERBS = VERBS | {"front": "serve:front", "keys": "serve:keys"}
# Imports and readers make millions of objects and hardly any cycles, so collecting often is futile.
OBJECTS_BETWEEN_COLLECTIONS = 200_000
gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _ALL_VERBS:
            return None
        command: click.Command = pkgutil.resolve_name(f"afterpod.cli.{_ALL_VERBS[cmd_name]}")
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            exit_with(error, ctx.invoked_subcommand)


def exit_with(error: Exception, verb: str | None = None) -> NoReturn:
    """Print the error, and exit with 2 for a usage error or 1 for any other.

    `wait` exits with 3 instead, since its 1 says that the run failed.
    """
    if not isinstance(error, AfterpodError | OSError):
        if verb != "wait":
            raise error
        sys.excepthook(type(error), error, error.__traceback__)
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    click.echo(f"afterpod: {printable(text, keep_newlines=True)}", err=True)
    sys.exit(2 if isinstance(error, UsageError) else 3 if verb == "wait" else 1)


class _PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"afterpod: {printable(record.message)}"


@click.group(
    cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="afterpod")
def afterpod() -> None:
    """Keeps the logs, Events and ending of Kubernetes pods after they are deleted.

    Each flag can also come from an AFTERPOD_* variable, or from the YAML file named by --config.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())
    log = logging.getLogger("afterpod")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def main() -> None:
    afterpod(prog_name="afterpod")
