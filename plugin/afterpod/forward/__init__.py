"""The Forward protocol, with no I/O."""
