"""The Forward source: log lines from Fluent, and records from other afterpods."""
