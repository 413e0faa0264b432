"""What all pages share, and so what outlasts a reload."""

import secrets
from dataclasses import dataclass, field
from itertools import count

from gerund_client.cli.debug.comparing import Comparison
from gerund_client.ui.daemon_client import DaemonClient
from gerund_client.ui.history import History
from gerund_client.ui.sending import Answer


@dataclass(slots=True)
class Workbench:
    client: DaemonClient
    history: History = field(default_factory=History)
    # Each by a model's name. A comparison has a number that changes with it.
    answers: dict[str, Answer] = field(default_factory=dict)
    comparisons: dict[str, tuple[int, Comparison]] = field(default_factory=dict)
    # How the ids of the pages' requests start.
    own_requests: str = field(default_factory=lambda: f"ui-{secrets.token_hex(3)}-")
    numbers: "count[int]" = field(default_factory=lambda: count(1))
