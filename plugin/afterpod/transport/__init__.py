"""Sockets, TLS and credentials, for both directions."""
