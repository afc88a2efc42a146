"""Reads --config: a YAML file that gives defaults for a verb's flags."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import yaml

from afterpod.runtime import yaml_checks

_NULLS = ("null", "Null", "NULL")


class _Loader(yaml.BaseLoader):
    """Reads every value as text, as a flag's is, and refuses a key that hides an earlier one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml_checks.refusal(f"{key.value} is given twice", key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _entries(path: Path) -> Iterator[tuple[str, int, Any]]:
    """Yield each top-level key with its line and value. A key can come more than once."""
    try:
        data = path.read_bytes()
        root = yaml.compose(data, _Loader)
        yaml_checks.check_size(data)
        if root is None or not root.value:
            return
        if not isinstance(root, yaml.MappingNode):
            raise click.BadParameter(f"{path} must map settings to values, as in `max-size: 20Gi`")
        for key, value in root.value:
            if isinstance(value, yaml.ScalarNode) and not value.style and value.value in _NULLS:
                value.value = ""
            yield str(key.value), key.start_mark.line + 1, _Loader("").construct_document(value)
    except OSError as error:
        raise click.BadParameter(f"{path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise click.BadParameter(f"{path} is {yaml_checks.not_valid(error)}") from None
    except RecursionError:
        raise click.BadParameter(f"{path} is nested too deeply") from None


def defaults_in(path: Path, ctx: click.Context) -> dict[str, Any]:
    """Return the values for the running verb. A repeatable flag's key may be repeated too."""
    options = _options_of(ctx.command)
    defaults: dict[str, Any] = {}
    for key, line, value in _entries(path):
        if not (option := options.get(key.replace("_", "-"))):
            _check_key_is_known(ctx.find_root(), path, key)
        elif value != "":  # a key with nothing after it, or null
            name, items = option.name or "", value if isinstance(value, list) else [value]
            texts = [item if isinstance(item, str) else json.dumps(item) for item in items]
            if option.multiple:
                defaults[name] = defaults.get(name, []) + texts
            elif name in defaults:
                raise click.BadParameter(f"{path}:{line}: {key} is given twice; keep one")
            elif len(texts) != 1:
                raise click.BadParameter(f"{path}:{line}: {key} takes one value")
            else:
                defaults[name] = texts[0]
    return defaults


def _options_of(command: click.Command | None) -> dict[str, click.Option]:
    options = (
        [param for param in command.params if isinstance(param, click.Option)] if command else []
    )
    return {name[2:]: option for option in options for name in option.opts if name.startswith("--")}


def _check_key_is_known(root: click.Context, path: Path, key: str) -> None:
    """Reject a key that no verb takes. One file can serve all verbs, but a typo must be noticed."""
    assert isinstance(root.command, click.Group)
    known: set[str] = set()
    for verb in root.command.list_commands(root):
        known |= _options_of(root.command.get_command(root, verb)).keys()
        if key.replace("_", "-") in known:
            return
    near = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(key, known, 1))
    raise click.BadParameter(f"{path}: there is no setting {key!r}{near}")
