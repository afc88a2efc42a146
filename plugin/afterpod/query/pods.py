"""Moved to `runs/`."""

from afterpod.runs.pods import *  # noqa: F403
