"""The checks of `afterpod doctor`. Each yields findings, and changes nothing."""
