"""Moved to `runs/`."""

from afterpod.runs.targets import *  # noqa: F403
