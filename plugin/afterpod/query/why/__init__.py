"""Builds the answer to `why`."""
