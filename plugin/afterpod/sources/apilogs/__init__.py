"""Container logs from the API server."""
