"""What a page shows. The page keeps the same fields in its URL."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

# Values of `step` that follow the page's own request when it is sent again.
ANSWER, TOKEN = "answer", "token-"


@dataclass(frozen=True, slots=True)
class View:
    model: str = ""
    # "reports", "comparison", or else the graph.
    page: str = ""
    # An operator's own fold is open, whatever `fold` says.
    fold: str = ""
    op: str = ""
    tensor: str = ""
    slice: str = ""
    colour: str = ""
    # The step at which it is paused: an id, `ANSWER`, or `TOKEN` and a number.
    step: str = ""
    report: str = ""
    # These two are not in the URL.
    search: str = ""
    hidden: str = ""

    @classmethod
    def from_page(cls, given: Mapping[str, object]) -> Self:
        return cls(**{field.name: str(given.get(field.name) or "") for field in fields(cls)})

    @property
    def shows_graph(self) -> bool:
        return bool(self.model) and self.page not in ("reports", "comparison")

    @property
    def is_on_own_request(self) -> bool:
        return self.step == ANSWER or self.step.startswith(TOKEN)
