"""Splits the kubectl plugin's arguments into those for kubectl, the plugin and the verb."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import click

from afterpod.cli.main import VERBS, afterpod
from afterpod.runtime.errors import UsageError

KUBECTL_FLAGS = ("--kubeconfig", "--context", "--as", "--as-group")
RELEASE_FLAG = "--release"
# kubectl users put these before the verb too, and their values could be mistaken for a verb.
_LEADING_FLAGS = ("-n", "--namespace", "-l", "--selector", "--archive")


def _command_of(verb: str) -> click.Command:
    command = afterpod.get_command(click.Context(afterpod), verb)
    assert command
    return command


@dataclass
class Arguments:
    verb: str | None
    for_verb: list[str] = field(default_factory=list)
    for_kubectl: list[str] = field(default_factory=list)
    release: str | None = None
    flags: set[str] = field(default_factory=set)  # the names of those in `for_verb`

    @cached_property
    def values(self) -> dict[str, Any]:
        """The verb's parsed arguments, by parameter name. Raises click's usage errors."""
        assert self.verb
        name = f"kubectl afterpod {self.verb}"
        return _command_of(self.verb).make_context(name, list(self.for_verb)).params


def verb_first(words: Sequence[str]) -> list[str]:
    for at, word in enumerate(words):
        is_a_value = at and words[at - 1] in (*KUBECTL_FLAGS, RELEASE_FLAG, *_LEADING_FLAGS)
        if word in VERBS and not is_a_value:
            return [word, *words[:at], *words[at + 1 :]]
    return list(words)


def parse(words: Sequence[str]) -> Arguments:
    """Split the arguments, which have been through `verb_first`."""
    if not words or words[0] not in VERBS:
        return Arguments(None, list(words))
    parsed = Arguments(words[0], release=os.environ.get("AFTERPOD_RELEASE"))
    options = [each for each in _command_of(words[0]).params if isinstance(each, click.Option)]
    with_values = {name for option in options if not option.is_flag for name in option.opts}
    rest = iter(words[1:])
    for word in rest:
        name, equals, value = word.partition("=")
        if word == "--":
            parsed.for_verb += [word, *rest]
        elif name in (*KUBECTL_FLAGS, RELEASE_FLAG):
            if not (value := value if equals else next(rest, "")):
                raise UsageError(f"{name} needs a value")
            if name == RELEASE_FLAG:
                parsed.release = value
            else:
                parsed.for_kubectl.append(f"{name}={value}")
        else:
            parsed.flags.add(name)
            parsed.for_verb.append(word)
            # So that `--grep --context` stays a search.
            if word in with_values and (following := next(rest, None)) is not None:
                parsed.for_verb.append(following)
    return parsed
