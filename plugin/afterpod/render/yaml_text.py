"""Turns afterpod's JSON output into YAML."""

import json
import re

import yaml


class _Dumper(yaml.SafeDumper):
    """Also quotes the strings that only kubectl would take for another type, as `y` and `1e-3`."""


_Dumper.add_implicit_resolver(
    "!other", re.compile(r"(?:[yYnN]|[-+]?\.?\d[\d_.a-fA-FoOxX+-]*)$"), None
)


def as_yaml(text: str) -> str:
    """`text` is one indented value, or a value on each line, which gives a stream of documents."""
    is_one = text.startswith(("{\n", "[\n"))
    return yaml.dump_all(
        map(json.loads, [text] if is_one else filter(None, text.split("\n"))),
        Dumper=_Dumper,
        explicit_start=not is_one,
        sort_keys=False,
        allow_unicode="\\u20" not in text,  # the marks that reorder text stay escaped
        width=1 << 30,
    )
