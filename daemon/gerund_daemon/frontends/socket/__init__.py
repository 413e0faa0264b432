"""Gerund's own protocol, on a Unix socket; see docs/protocol.md."""
