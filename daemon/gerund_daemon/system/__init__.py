"""Settings, access, logs and systemd: what the daemon needs of the machine."""
