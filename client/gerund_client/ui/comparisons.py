"""Reads what `gectl compare --json` prints."""

import json
from dataclasses import fields
from typing import Any

from gerund.errors import Code, GerundError
from gerund_client.cli.debug.comparing import Comparison
from gerund_client.cli.debug.differences import Difference
from gerund_client.cli.debug.html_report import render

_FIGURES = ("cosine", "relative_l2", "max_error", "own_error", "inherited_error", "effect")


def read_comparison(name: str, content: bytes) -> Comparison:
    try:
        data = json.loads(content)
        if "error" in data:
            raise _invalid(f"{name} holds a comparison that failed: {data['error']['message']}")
        comparison = Comparison(
            *(str(data["title"]), str(data["reference"]), float(data["tolerance"])),
            *([_difference(tensor) for tensor in data["tensors"]], int(data["unmatched"])),
            note=str(data.get("note", "")),
        )
        # Whatever a hand has changed in it must fail now, and not when it is drawn.
        render(comparison)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise _invalid(f"{name} is not what `gectl compare --json` prints") from None
    return comparison


def _difference(given: dict[str, Any]) -> Difference:
    known = {f.name: given[f.name] for f in fields(Difference) if given.get(f.name) is not None}
    # NaN and the infinities come as strings.
    known |= {name: float(known[name]) for name in _FIGURES if name in known}
    known |= {f.name: str(known.get(f.name, "")) for f in fields(Difference) if f.type is str}
    return Difference(**known)


def _invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)
