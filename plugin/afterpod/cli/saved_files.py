"""`--from`: lets a reading verb answer from saved files, through a temporary archive."""

import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from afterpod.query.model import Target
from afterpod.runtime.errors import AfterpodError, UsageError

_PARAMETER = "saved_files"


def given_paths() -> tuple[Path, ...]:
    """The paths of --from, inside a verb that `reads_saved_files`."""
    paths: tuple[Path, ...] = click.get_current_context().params[_PARAMETER]
    return paths


def with_given_paths(command: str) -> str:
    """Make a suggested command read the saved files, since the temporary archive will be gone."""
    words = shlex.split(command)
    kept = words[: words.index("--archive")] if "--archive" in words else words
    return shlex.join([*kept, *(word for path in given_paths() for word in ("--from", str(path)))])


def reads_saved_files(command: click.Command) -> click.Command:
    """Add --from to a command that `reading_verb` made."""
    assert command.callback
    verb = command.callback

    def run(**values: Any) -> None:
        if paths := values.pop(_PARAMETER):
            _run_on_files(verb, paths, values)
        else:
            verb(**values)

    command.callback = run
    option = click.Option(
        ["--from", _PARAMETER],
        type=click.Path(path_type=Path),
        multiple=True,
        metavar="PATH",
        help="Read these saved files, as `import` does, in place of an archive; can be repeated.",
    )
    command.params.insert(1, option)
    return command


def _run_on_files(
    verb: Callable[..., None], paths: tuple[Path, ...], values: dict[str, Any]
) -> None:
    # Imported late, so that a lookup in an archive starts quickly.
    import tempfile

    from afterpod.cli.import_ import import_for_reading

    if values.get("follow"):
        raise UsageError("--follow cannot be used with --from, since saved files do not grow")
    # So that the temporary copies of the user's logs are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="afterpod-") as folder:
        archive = Path(folder, "archive")
        pods = import_for_reading(paths, archive)
        # With no status, nothing says which pod failed.
        if pods and not values["target"] and click.get_current_context().info_name != "ls":
            if len(pods) > 1:
                raise UsageError(f"these are several pods' logs; name one of: {', '.join(pods)}")
            values["target"] = Target.parse(pods[0])
        try:
            verb(**values | {"archive": (archive,)})
        except AfterpodError as error:
            error.args = (str(error).replace(str(archive), ", ".join(map(str, paths))),)
            raise
