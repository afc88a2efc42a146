"""What the reading verbs share on the command line: the target, `-o`, and completion of both."""

import atexit
import functools
import gc
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import click

from afterpod.cli.flags import Verb, takes
from afterpod.cli.query_source import SourceSettings, service_for
from afterpod.query.model import Report, Scope, Target
from afterpod.query.service import QueryService
from afterpod.render.terminal import as_json, for_terminal
from afterpod.runtime.errors import AfterpodError

# More than a shell can usefully offer.
MAX_COMPLETIONS = 500


def _complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """Complete a namespace or a target."""
    roots = (root.expanduser() for root in ctx.params.get("archive") or ())
    service, lead = QueryService(roots, warn=lambda _: None), "pod/" * typed.startswith("pod/")
    try:
        if param.name == "namespace":
            return sorted(folder for folder in service.namespaces() if folder.startswith(typed))
        names = service.target_names(Scope(namespace=ctx.params.get("namespace") or ()))
    except (AfterpodError, OSError):
        return []
    targets = (name if "/" in name else lead + name for name in names if name.isprintable())
    return sorted(name for name in targets if name.startswith(typed))[:MAX_COMPLETIONS]


def _parse_target(ctx: click.Context, _: click.Parameter, words: tuple[str, ...]) -> Target | None:
    try:
        if len(words) > 2 or (len(words) == 2 and "/" in "".join(words)):
            raise ValueError(f"give one NAME, KIND/NAME or KIND NAME, and not {' '.join(words)!r}")
        return Target.parse("/".join(words)) if words else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


class ReadingCommand(click.Command):
    """Also takes kubectl's spellings: `-o=json`, `--follow=true`, and -A, which outranks -n."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, click.Option)]
        is_switch = {name: option.is_flag for option in options for name in option.opts}
        words, given = [], iter(args)
        for word in given:
            name, _, value = word.partition("=")
            if is_switch.get(word) is False:
                words += [word, *islice(given, 1)]
            elif is_switch.get(name) and value in ("true", "false"):
                words += [name] * (value == "true")
            else:
                words += [name, value] if value and is_switch.get(name) is False else [word]
        rest = super().parse_args(ctx, words)
        if ctx.params.get("all_namespaces"):
            ctx.params["namespace"] = ()
        return rest


_ALL_NAMESPACES = click.Option(
    ["-A", "--all-namespaces"], is_flag=True, help="Every namespace, whatever -n says."
)
_FROM = click.Option(
    ["--from", "saved_files"],
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="PATH",
    help="Read these saved files, as `import` does, in place of an archive; can be repeated.",
)


def reading_verb(
    *settings: Any,
    needs_target: bool = False,
    needs_subject: bool = False,
    formats: tuple[str, ...] = ("json",),
    default_format: str = "text",
) -> Callable[[Verb], click.Command]:
    """Make a command whose function gets a service, each of `settings`, a `Scope`, and so on.

    For `-o yaml` the function is asked for JSON, which `write` converts. A verb that needs no
    target also takes --from. A subject is a target, saved files, or a filter that picks pods.
    """

    def decorate(verb: Verb) -> click.Command:
        @functools.wraps(verb)
        def run(*args: Any, output: str, all_namespaces: bool, **values: Any) -> None:
            atexit.register(gc.freeze)  # skips the collection at exit, a tenth of a lookup
            *own, scope, source = args
            target, paths = values.pop("target"), values.pop("saved_files", ())
            has_subject = target or paths or scope.selector or scope.node
            if needs_subject and not has_subject:
                raise click.UsageError(
                    "Missing argument 'TARGET'. Name one, or select pods with -l."
                )

            def answer(service: QueryService, target: Target | None) -> None:
                service.uses_default_namespace = not all_namespaces
                verb(service, *own, scope, target, "json" if output == "yaml" else output, **values)

            if paths:
                from afterpod.cli.saved_files import answer_from  # late: it imports the writer

                answer_from(paths, target, answer)
            else:
                answer(service_for(source), target)

        command = click.command(cls=ReadingCommand)(takes(*settings, Scope, SourceSettings)(run))
        command.params[:0] = [
            click.Argument(
                ["target"],
                nargs=-1,
                metavar="TARGET" if needs_target else "[TARGET]",
                required=needs_target,
                callback=_parse_target,
            ),
            *([] if needs_target else [_FROM]),
            _ALL_NAMESPACES,
            click.Option(
                ["-o", "--output"],
                type=click.Choice(tuple(dict.fromkeys((default_format, *formats, "yaml")))),
                default=default_format,
                envvar="AFTERPOD_OUTPUT",
                help="The format.",
            ),
        ]
        for param in command.params:
            if param.name in ("namespace", "target"):
                param._custom_shell_complete = _complete  # `takes` has no way to say it
        return command

    return decorate


def write(text: str) -> None:
    """Write to stdout as UTF-8 whatever the locale is, since that is what pods print."""
    if (ctx := click.get_current_context(silent=True)) and ctx.params.get("output") == "yaml":
        from afterpod.render.yaml_text import as_yaml  # imported late, so that verbs start quickly

        text = as_yaml(text)
    text = for_terminal(text) if sys.stdout.isatty() else text
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def format_report(
    report: Report, output: str, show_all: bool = False, show_last_lines: bool = False
) -> str:
    if output == "json":
        return as_json(report.answer, indent=2)
    # Imported late, so that the other verbs and formats start faster.
    if output == "html":
        from afterpod.render.why_html import as_html

        return as_html(report, show_all, show_last_lines)
    from afterpod.render.why_text import as_text

    return as_text(report.answer, report.timeline, show_all, show_last_lines)
