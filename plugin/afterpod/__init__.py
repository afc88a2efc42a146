"""afterpod keeps the logs, Events and ending of Kubernetes pods. It offers no Python API."""

__version__ = "0.2.0"
