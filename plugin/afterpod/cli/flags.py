"""Makes flags, AFTERPOD_* variables and config file keys out of settings dataclasses."""

import dataclasses
import difflib
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from afterpod.runtime.settings import Option

Verb = Callable[..., None]


class _Parsed(click.ParamType[Any]):
    name = "value"
    envvar_list_splitter = "\n"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _flag(field: dataclasses.Field[Any], default: Any) -> Callable[[Verb], Verb]:
    option: Option = field.metadata["option"]
    names = [f"--{field.name.replace('_', '-')}", *filter(None, [option.short]), field.name]
    variable = f"AFTERPOD_{field.name.upper()}"
    if default is False:
        return click.option(*names, is_flag=True, envvar=variable, help=option.help)
    is_plain = isinstance(default, str | int | Path) and "[default" not in option.help
    return click.option(
        *names,
        type=_Parsed(option.parse),
        multiple=default == (),
        envvar=variable,
        metavar=option.metavar,
        help=f"{option.help} [default: {default}]" if is_plain else option.help,
    )


def takes(*defaults: Any) -> Callable[[Verb], Verb]:
    """Gives the verb, as its first arguments, each of these settings with what the user chose.

    Each is a dataclass of `setting` fields, or of such dataclasses; as a class or an instance.
    """
    instances = [each() if isinstance(each, type) else each for each in defaults]

    def add_flags(verb: Verb, settings: Any) -> Verb:
        for field in reversed(dataclasses.fields(settings)):
            default = getattr(settings, field.name)
            verb = _flag(field, default)(verb) if field.metadata else add_flags(verb, default)
        return verb

    def chosen(settings: Any, values: dict[str, Any]) -> Any:
        given = {
            field.name: values.pop(field.name)
            if field.metadata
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


def _load_config(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    import yaml  # only now, to keep readers quick

    try:
        # Every value as text, so that it is read just as a flag's would be.
        config = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except OSError as error:
        raise click.BadParameter(f"{path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        line = f" (line {mark.line + 1})" if (mark := getattr(error, "problem_mark", None)) else ""
        raise click.BadParameter(f"{path} is not valid YAML{line}") from None
    if not isinstance(config, dict):
        raise click.BadParameter(f"{path} must map settings to values, as in `max-size: 20Gi`")
    options = _options_of(ctx.command)
    ctx.default_map = {}
    for key, value in config.items():
        if option := options.get(key.replace("_", "-")):
            if value == "":  # a key with nothing after it
                continue
            items = value if isinstance(value, list) else [value]
            texts = [item if isinstance(item, str) else json.dumps(item) for item in items]
            if not option.multiple and len(texts) != 1:
                raise click.BadParameter(f"{path}: {key} takes one value")
            ctx.default_map[option.name or ""] = texts if option.multiple else texts[0]
        else:
            _check_some_verb_takes(ctx.find_root(), path, key)


def _options_of(command: click.Command | None) -> dict[str, click.Option]:
    options = (
        [param for param in command.params if isinstance(param, click.Option)] if command else []
    )
    return {name[2:]: option for option in options for name in option.opts if name.startswith("--")}


def _check_some_verb_takes(root: click.Context, path: Path, key: str) -> None:
    """One file can serve all verbs, but a misspelt limit must not pass unnoticed."""
    assert isinstance(root.command, click.Group)
    known: set[str] = set()
    for verb in root.command.list_commands(root):
        known |= _options_of(root.command.get_command(root, verb)).keys()
        if key.replace("_", "-") in known:
            return
    near = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(key, known, 1))
    raise click.BadParameter(f"{path}: there is no setting {key!r}{near}")


_config_flag = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    envvar="AFTERPOD_CONFIG",
    is_eager=True,
    expose_value=False,
    callback=_load_config,
    help="A YAML file of settings, named as the flags are.",
)
