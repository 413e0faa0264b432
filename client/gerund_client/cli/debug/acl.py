"""Dump settings from an Ascend `acl.json`."""

import json
from pathlib import Path
from typing import Any

from gerund.errors import Code, GerundError
from gerund.wire.messages import optional, optional_list, required


def read_acl(path: Path, model: str) -> dict[str, Any]:
    """The options of `gectl dump` that the file sets for this model."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        return _options(required(content, "dump", dict), model)
    except (ValueError, RecursionError, GerundError) as error:
        raise GerundError(Code.INVALID_ARGUMENT, f"bad settings in {path}: {error}") from None


def _options(dump: dict[str, Any], model: str) -> dict[str, Any]:
    listed = optional_list(dump, "dump_list", dict) or [{}]
    # An item with no name is for every model, and one with no layers for every layer.
    items = [item for item in listed if optional(item, "model_name", str) in (None, model)]
    if not items:
        names = ", ".join(repr(item["model_name"]) for item in listed)
        raise ValueError(f"dump_list names {names}, but not {model!r}")
    layers = [optional_list(item, "layer", str) or [] for item in items]
    debug = optional(dump, "dump_debug", str)
    if debug not in (None, "on", "off"):
        raise ValueError(f"dump_debug must be 'on' or 'off', not {debug!r}")
    folder = optional(dump, "dump_path", str)
    return {
        "ops": [name for names in layers for name in names] if all(layers) else [],
        "mode": optional(dump, "dump_mode", str),
        "steps": optional(dump, "dump_step", str) or None,
        "data": optional(dump, "dump_data", str),
        "overflow": debug == "on",
        "out": Path(folder) if folder else None,
    }
