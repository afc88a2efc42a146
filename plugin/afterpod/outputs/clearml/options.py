"""The switch for the ClearML output, and the variables that ClearML's own programs read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from afterpod.runtime.errors import UsageError
from afterpod.runtime.settings import setting

_REQUIRED = ("CLEARML_API_HOST", "CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY")


@dataclass(frozen=True)
class ClearmlSettings:
    clearml: bool = setting(
        False,
        "Append a failed pod's ending to its ClearML task's log. Reads CLEARML_API_HOST, "
        "CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY.",
    )


@dataclass(frozen=True)
class Account:
    host: str
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> Self:
        # A value from a Secret often ends in a newline.
        values = {name: variables.get(name, "").strip() for name in _REQUIRED}
        if missing := [name for name, value in values.items() if not value]:
            raise UsageError(f"--clearml needs {' and '.join(missing)} in the environment")
        host, access_key, secret_key = values.values()
        if not _is_plain_url(host):
            raise UsageError(
                "CLEARML_API_HOST must be a URL such as http://clearml-apiserver:8008, "
                "with no user or password"
            )
        return cls(host.rstrip("/"), access_key, secret_key)


def _is_plain_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_address = bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return has_address and url.scheme in ("http", "https") and url.username is None
