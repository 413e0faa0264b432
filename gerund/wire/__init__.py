"""What the daemon, its workers and its clients say to each other; see docs/protocol.md."""
