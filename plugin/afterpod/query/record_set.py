"""Moved to `runs/`."""

from afterpod.runs.record_set import *  # noqa: F403
