"""`afterpod serve`: the read-only HTTP API, with Kubernetes' own access control."""
