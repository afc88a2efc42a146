"""Sends the archive on to Fluent or another afterpod."""
