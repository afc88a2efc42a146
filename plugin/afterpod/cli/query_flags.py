"""What the reading verbs share on the command line: the target, `-o`, and completion of both."""

import atexit
import functools
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from afterpod.cli.flags import Verb, takes
from afterpod.query.archives import DEFAULT_ROOT, Archives
from afterpod.query.names import known_names
from afterpod.query.scope import Scope
from afterpod.query.targets import Target
from afterpod.runtime.errors import AfterpodError

# More than a shell can usefully offer.
MAX_COMPLETIONS = 500
# Readers make millions of objects and hardly any cycles, so collecting often is a waste.
OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _archives_for_completion(ctx: click.Context, namespaces: tuple[str, ...]) -> Archives | None:
    roots: tuple[Path, ...] = ctx.params.get("archive") or (DEFAULT_ROOT,)
    scope = Scope(archive=tuple(root.expanduser() for root in roots), namespace=namespaces)
    return Archives(scope).quietly(scope) if all(map(os.path.isdir, scope.archive)) else None


def _complete_target(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    try:
        archives = _archives_for_completion(ctx, ctx.params.get("namespace") or ())
        names = known_names(archives) if archives else {}
    except (AfterpodError, OSError):
        return []
    lead = "pod/" * typed.startswith("pod/")
    targets = (name if "/" in name else lead + name for name in names if name.isprintable())
    return sorted(name for name in targets if name.startswith(typed))[:MAX_COMPLETIONS]


def _complete_namespace(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    try:
        archives = _archives_for_completion(ctx, ())
        found = {f for root in archives.roots for f in archives.folders(root)} if archives else ()
    except (AfterpodError, OSError):
        return []
    return sorted(folder for folder in found if folder.startswith(typed))


def _parse_target(ctx: click.Context, _: click.Parameter, text: str | None) -> Target | None:
    try:
        return None if text is None else Target.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def reading_verb(
    *settings: Any, needs_target: bool = False, formats: tuple[str, ...] = ("json",)
) -> Callable[[Verb], click.Command]:
    """The verb gets a `Scope`, each of `settings`, `target` and `output`."""

    def decorate(verb: Verb) -> click.Command:
        @functools.wraps(verb)
        def unhindered(*args: Any, **values: Any) -> None:
            gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
            atexit.register(gc.freeze)  # spares the last collection, a tenth of a lookup
            verb(*args, **values)

        with_flags = click.option(
            "-o",
            "--output",
            type=click.Choice(("text", *formats)),
            default="text",
            envvar="AFTERPOD_OUTPUT",
            help="The format.",
        )(takes(*settings, Scope)(unhindered))
        command = click.command()(
            click.argument(
                "target",
                required=needs_target,
                callback=_parse_target,
                shell_complete=_complete_target,
            )(with_flags)
        )
        for param in command.params:
            if param.name == "namespace":
                param._custom_shell_complete = _complete_namespace  # `takes` has no way to say it
        return command

    return decorate


def write(text: str) -> None:
    """As UTF-8 whatever the locale is, since that is what pods print."""
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def as_json(value: object, indent: int = -1) -> str:
    data = msgspec.json.encode(value)
    text = (msgspec.json.format(data, indent=indent) if indent > 0 else data).decode()
    # JSON only has to escape the controls below the space, and terminals obey others too.
    return (text if text.isascii() and "\x7f" not in text else text.translate(_ESCAPED)) + "\n"


_ESCAPED = {
    code: f"\\u{code:04x}"
    for code in (*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
}
