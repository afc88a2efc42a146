"""Moved to `systems`."""

from afterpod.history.systems import OWNER_KINDS

BUILT_IN = tuple(kind for kind in OWNER_KINDS if kind.group != "tekton.dev")
