"""Dump settings from an Ascend `acl.json`."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gerund.errors import Code, GerundError
from gerund.wire.messages import optional, optional_list, required
from gerund.wire.records import Record

# `dump_op_switch` is for operators that are called outside a model, of which there are none, and
# records always have what `dump_stats` can ask for.
_KEYS = (
    "dump_list", "dump_path", "dump_mode", "dump_step", "dump_data", "dump_debug", "dump_level",
    "dump_op_switch", "dump_stats",
)  # fmt: skip
_ITEM_KEYS = ("model_name", "layer", "optype_blacklist", "opname_blacklist")


class Blacklist:
    """Tensors to leave out, each an operator's type or name with a position such as `input1`."""

    def __init__(self, items: Collection[dict[str, Any]] = ()) -> None:
        self._types = _positions(items, "optype_blacklist")
        self._names = _positions(items, "opname_blacklist")

    def __contains__(self, record: Record) -> bool:
        position = f"{record.io}{record.index}"
        return record.kind == "tensor" and (
            (record.op_type, position) in self._types or (record.op_name, position) in self._names
        )


def _positions(items: Collection[dict[str, Any]], key: str) -> set[tuple[str, str]]:
    entries = (entry for item in items for entry in optional_list(item, key, dict) or ())
    found = {
        (required(entry, "name", str), position)
        for entry in entries
        for position in optional_list(entry, "pos", str) or ()
    }
    for _, position in found:
        if not re.fullmatch(r"(in|out)put[0-9]+", position):
            raise ValueError(f"a pos in {key} is like 'input0' or 'output1', not {position!r}")
    return found


def _refuse_others(settings: dict[str, Any], known: Collection[str]) -> None:
    if others := [key for key, value in settings.items() if value and key not in known]:
        raise ValueError(f"{others[0]!r} is not supported; the keys there are {', '.join(known)}")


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
    _refuse_others(dump, _KEYS)
    if (level := optional(dump, "dump_level", str)) not in (None, "op", "all"):
        raise ValueError(f"dump_level must be 'op' or 'all', not {level!r}")
    listed = optional_list(dump, "dump_list", dict) or [{}]
    # An item with no name is for every model, and one with no layers for every layer.
    items = [item for item in listed if optional(item, "model_name", str) in (None, model)]
    if not items:
        names = ", ".join(repr(item["model_name"]) for item in listed)
        raise ValueError(f"dump_list names {names}, but not {model!r}")
    for item in items:
        _refuse_others(item, _ITEM_KEYS)
    layers = [optional_list(item, "layer", str) or [] for item in items]
    debug = optional(dump, "dump_debug", str)
    if debug not in (None, "on", "off"):
        raise ValueError(f"dump_debug must be 'on' or 'off', not {debug!r}")
    folder = optional(dump, "dump_path", str)
    return {
        "ops": [name for names in layers for name in names] if all(layers) else [],
        "blacklist": Blacklist(items),
        "mode": optional(dump, "dump_mode", str),
        "steps": optional(dump, "dump_step", str) or None,
        "data": optional(dump, "dump_data", str),
        "overflow": debug == "on",
        "out": Path(folder) if folder else None,
    }
