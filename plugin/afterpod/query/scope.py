"""Moved to `runs/`."""

from afterpod.runs.scope import *  # noqa: F403
