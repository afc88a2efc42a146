"""Turns Kubernetes objects into records and verdicts. No I/O; the clock is an argument."""
