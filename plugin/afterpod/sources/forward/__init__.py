"""The Forward server: log lines from Fluent."""
