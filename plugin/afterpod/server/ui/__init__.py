"""`afterpod ui`: web pages on loopback, over any query service."""
