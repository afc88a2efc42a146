"""From Kubernetes objects to records and causes, with no I/O and the clock as an argument."""
