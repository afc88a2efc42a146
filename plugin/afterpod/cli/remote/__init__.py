"""Holds one module path that released kubectl plugins run."""
