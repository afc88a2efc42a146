"""Read-only queries on an archive. Callers use only `service` and `model`."""
