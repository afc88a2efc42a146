"""Reads one archive file, through its index where it has one."""
