"""Recordings of failed pods from a real cluster, which `afterpod demo` imports."""
