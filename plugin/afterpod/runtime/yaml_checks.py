"""What every reader of users' YAML needs: bounds on its size, and errors that give the cause."""

import contextlib
from collections.abc import Iterator

import yaml

# Real files nest about 15 deep. libyaml's composer recurses, and crashes on far deeper ones.
MAX_DEPTH = 200
# Aliases of aliases multiply: 500 bytes can stand for a billion values.
MAX_ALIASED_VALUES = 100_000

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
# What to do about the mistakes that are easy to make, by a phrase of the parser's message.
_ADVICE = {
    "'\\t'": "indent with spaces, not tabs",
    "escape": "put text that has backslashes in single quotes",
    "mapping values": "check the indentation, and put text that has ': ' in single quotes",
    "block end": "check the indentation, and put text that begins with [ or { in single quotes",
    "alias": "put text that begins with * in single quotes",
}


def refusal(problem: str, mark: object) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)  # type: ignore[arg-type]


def _events(text: str | bytes) -> Iterator[yaml.Event]:
    # A syntax error is left to the loader, which first gives the documents before it.
    with contextlib.suppress(yaml.YAMLError):
        yield from yaml.parse(text, _PARSER)


def check_size(text: str | bytes) -> None:
    """Raise YAMLError if loading the text would take far more than its length suggests."""
    sizes: dict[str | None, int] = {}  # the number of values under each anchor
    unclosed: list[tuple[str | None, int]] = []
    aliased = 0
    for written, event in enumerate(_events(text)):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise refusal("an alias contains itself", event.start_mark)
            aliased += sizes.get(event.anchor, 1)
            if aliased > MAX_ALIASED_VALUES + written:
                problem = f"its aliases expand to more than {MAX_ALIASED_VALUES:,} values"
                raise refusal(problem, event.start_mark)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, written + aliased))
            if len(unclosed) > MAX_DEPTH:
                raise refusal(f"it is nested more than {MAX_DEPTH} deep", event.start_mark)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = written + aliased - before


def describe(error: yaml.YAMLError, first_line: int = 1) -> tuple[int | None, str]:
    """Give an error's line and cause. Its own text quotes the line, which may hold a secret."""
    if isinstance(error, yaml.reader.ReaderError):
        return None, "it has a control character, or is not UTF-8: save it as UTF-8 text"
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return None, str(error)
    cause = error.problem or ""
    if error.context and error.context_mark and error.context_mark.line < error.problem_mark.line:
        cause += f", {error.context} that begins on line {error.context_mark.line + first_line}"
    advice = next((f"; {text}" for phrase, text in _ADVICE.items() if phrase in cause), "")
    return error.problem_mark.line + first_line, cause + advice


def not_valid(error: yaml.YAMLError) -> str:
    line, cause = describe(error)
    return f"not valid YAML{f' at line {line}' if line else ''}: {cause}"
