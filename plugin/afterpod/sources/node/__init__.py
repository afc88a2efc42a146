"""Container logs from the files on a node."""
