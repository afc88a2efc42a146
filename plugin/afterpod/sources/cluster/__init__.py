"""Pods, Events and Jobs, from the API server."""
