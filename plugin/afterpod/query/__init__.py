"""Asks an archive: targets, merging, and the answer to why. It never writes."""
