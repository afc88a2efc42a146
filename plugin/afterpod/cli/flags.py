"""Makes flags, AFTERPOD_* variables and config file keys out of settings dataclasses."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from afterpod.runtime.settings import Option
from afterpod.runtime.user_files import expanded

Verb = Callable[..., None]


class _Parsed(click.ParamType[Any]):
    name = "value"
    envvar_list_splitter = "\n"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            parsed = self._parse(value)
            return expanded(parsed) if isinstance(parsed, Path) else parsed
        except OverflowError:
            self.fail("the number is too large", param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _TopicOption(click.Option):
    def __init__(self, *args: Any, topic: str | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.topic = topic


class GroupedCommand(click.Command):
    """A command whose --help lists its flags by topic, after those that have none.

    The flags in `common` are listed first, and their topics come before the other topics.
    """

    def __init__(self, *args: Any, common: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.common = common

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        params = {param.opts[0]: param for param in self.get_params(ctx)}
        topics: dict[str, list[click.Parameter]] = {"Options": []}
        for flag in dict.fromkeys([*self.common, *params]):
            of_topic = topics.setdefault(getattr(params[flag], "topic", None) or "Options", [])
            (topics["Options"] if flag in self.common else of_topic).append(params[flag])
        for topic, listed in topics.items():
            with formatter.section(topic):
                formatter.write_dl([row for each in listed if (row := each.get_help_record(ctx))])


def _from_every_source(ctx: click.Context, param: click.Parameter, given: Any) -> tuple[Any, ...]:
    in_file = (ctx.default_map or {}).get(param.name or "", ())
    overridden = param.type_cast_value(ctx, [*(param.value_from_envvar(ctx) or ()), *in_file])
    return tuple(dict.fromkeys([*given, *overridden]))


def _flag(field: dataclasses.Field[Any], default: Any, topic: str | None) -> Callable[[Verb], Verb]:
    option: Option = field.metadata["option"]
    names = [f"--{field.name.replace('_', '-')}", *filter(None, [option.short]), field.name]
    flag = functools.partial(
        click.option, *names, cls=_TopicOption, topic=topic, envvar=f"AFTERPOD_{field.name.upper()}"
    )
    if default is False:
        return flag(is_flag=True, help=option.help)
    shows_default = isinstance(default, str | int | Path) and "[default" not in option.help
    return flag(
        type=_Parsed(option.parse),
        multiple=default == (),
        callback=_from_every_source if option.adds_up else None,
        metavar=option.metavar,
        help=f"{option.help} [default: {default}]" if shows_default else option.help,
    )


def takes(*defaults: Any) -> Callable[[Verb], Verb]:
    """Add flags for these settings, and pass the verb the user's values as its first arguments.

    Each is a dataclass of `setting` and `section` fields, given as a class or an instance.
    """
    instances = [each() if isinstance(each, type) else each for each in defaults]

    def add_flags(verb: Verb, settings: Any, outer_topic: str | None = None) -> Verb:
        for field in reversed(dataclasses.fields(settings)):
            default = getattr(settings, field.name)
            topic = field.metadata.get("topic") or outer_topic
            if "option" in field.metadata:
                verb = _flag(field, default, topic)(verb)
            else:
                verb = add_flags(verb, default, topic)
        return verb

    def chosen(settings: Any, values: dict[str, Any]) -> Any:
        given = {
            field.name: values.pop(field.name)
            if "option" in field.metadata
            else chosen(getattr(settings, field.name), values)
            for field in dataclasses.fields(settings)
        }
        return dataclasses.replace(
            settings, **{k: v for k, v in given.items() if v not in (None, ())}
        )

    def decorate(verb: Verb) -> Verb:
        @functools.wraps(verb)
        def with_settings(**values: Any) -> None:
            verb(*[chosen(settings, values) for settings in instances], **values)

        wrapped: Verb = _config_flag(with_settings)
        for settings in reversed(instances):
            wrapped = add_flags(wrapped, settings)
        return wrapped

    return decorate


def _load_config(ctx: click.Context, _: click.Parameter, paths: tuple[Path, ...]) -> None:
    if len(set(paths)) > 1:
        raise click.BadParameter("it takes one file: put all the settings in that")
    if paths:
        from afterpod.cli.config_file import defaults_in  # late, so that verbs start quickly

        ctx.default_map = defaults_in(paths[0], ctx)


_config_flag = click.option(
    "--config",
    type=_Parsed(Path),
    metavar="FILE",
    envvar="AFTERPOD_CONFIG",
    multiple=True,
    is_eager=True,
    expose_value=False,
    callback=_load_config,
    help="A YAML file of settings, with the flags' names as keys.",
)
