"""Where in its author's program a node came from: the module, and the line of source."""

import re
from collections.abc import Iterator
from typing import NamedTuple


class Provenance(NamedTuple):
    """Each is empty if the model does not say."""

    # As PyTorch's `named_modules` has it, such as `encoder.layer.3.attention`.
    module: str = ""
    # `file.py:line`
    source: str = ""


def module_in_name(name: str) -> str:
    """The module of a node whose name is a path, such as `/encoder/layer.3/attention/MatMul`."""
    if not re.fullmatch(r"[\w./:~-]+", name):
        return ""
    parts = [part for part in name.split("/")[:-1] if part]
    # PyTorch names a Sequential's item after its holder, which gives `/features/features.0/Conv`.
    followed = zip(parts, [*parts[1:], ""], strict=False)
    return ".".join(part for part, inner in followed if re.sub(r"\.\d+$", "/", inner) != f"{part}/")


def enclosing_modules(module: str) -> Iterator[str]:
    """The module itself, and then each one around it."""
    while module:
        yield module
        module = module.rpartition(".")[0]
