"""What a model is loaded from: a file, a folder, or `hf:OWNER/NAME`."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from gerund.errors import Code, GerundError

_HUB = "hf:"
# A model's name as the hub shows it, or its page's address, in which a path has one slash less.
_HUB_NAME = re.compile(r"(?:https://?huggingface\.co/)?(\w[\w-]*/[\w.-]+)(?<!\.onnx)(?<!\.gem)/?")


def is_on_hub(source: str | os.PathLike[str]) -> bool:
    # A file that has such a name could be loaded before there was a hub, and still can.
    return os.fspath(source).startswith(_HUB) and not os.path.lexists(source)


def stem_of(source: str | os.PathLike[str]) -> str:
    """What the model is called unless it is given a name. Dots belong to a folder's name."""
    if is_on_hub(source):
        return Path(os.fspath(source).removeprefix(_HUB).partition("@")[0]).name
    path = Path(source)
    return Path(os.path.normpath(path.absolute())).name if os.path.isdir(path) else path.stem  # noqa: PTH112


def locate(
    source: str | os.PathLike[str], onnx: str | None, progress: Callable[[int, int], None]
) -> tuple[Path, str | None]:
    """The file or folder on this machine, fetched if need be, and which ONNX file to take."""
    if not is_on_hub(source):
        _suggest_hub(os.fspath(source))
        return Path(source), onnx
    from gerund_client.hub import fetch

    return fetch(os.fspath(source), onnx, progress)


def _suggest_hub(source: str) -> None:
    # With a folder of the owner's name, it is more likely a path that was mistyped.
    if (name := _HUB_NAME.fullmatch(source)) and not os.path.lexists(Path(source).parent):
        raise GerundError(
            Code.NOT_FOUND,
            f"cannot read {source!r}: No such file or directory; "
            f"for a model on the Hugging Face Hub, write {_HUB}{name[1]}",
        )
