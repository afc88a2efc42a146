"""Moved to `runs/`."""

from afterpod.runs.keys import *  # noqa: F403
