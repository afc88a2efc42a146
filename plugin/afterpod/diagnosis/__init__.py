"""From the end of a log to the error that explains the failure, with no I/O. See README.md."""
