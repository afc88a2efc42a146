"""Saved files, for `afterpod import`."""
