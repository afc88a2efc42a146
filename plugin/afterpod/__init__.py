"""afterpod keeps the logs, Events and ending of Kubernetes pods. docs/python.md shows the API."""

from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from afterpod.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Import the API at its first use, so that every command starts quickly."""
        if name[0].isupper() or name in ("connect", "__all__"):
            import afterpod.api

            if name == "__all__" or name in afterpod.api.__all__:
                return getattr(afterpod.api, name)
        raise AttributeError(f"module 'afterpod' has no attribute {name!r}")
