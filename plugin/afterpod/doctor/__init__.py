"""The checks of `afterpod doctor`. Each yields findings, and leaves nothing behind."""
