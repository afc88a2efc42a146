"""The `--notify` output: tells people about failed and stuck workloads, through Apprise."""
