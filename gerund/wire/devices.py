"""How devices are named: `cpu`, `emulator`, or a list such as `cpu:0,cpu:1`."""

import re

from gerund.errors import Code, GerundError

MOST_DEVICES = 256
_DEVICE = re.compile(r"(cpu|emulator|cuda)(?::([0-9]{1,4}))?")


def parse_devices(text: str) -> tuple[str, int]:
    """The kind of the devices, and how many there are."""
    names = [name.strip() for name in text.split(",")]
    kinds, indices = set(), []
    for name in names:
        if (found := _DEVICE.fullmatch(name)) is None:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"unknown device {name[:100]!r}: choose cpu, emulator, cuda or "
                "a list like cpu:0,cpu:1",
            )
        kinds.add(found[1])
        indices += [int(found[2])] if found[2] else []
    if "cuda" in kinds and len(names) > 1:
        raise GerundError(Code.UNSUPPORTED, "a model cannot be spread over cuda devices")
    if len(kinds) > 1 or len(set(indices)) < len(indices) or len(names) > MOST_DEVICES:
        raise GerundError(
            Code.INVALID_ARGUMENT,
            f"{text[:100]!r} must list at most {MOST_DEVICES} different devices of one kind",
        )
    return kinds.pop(), len(names)
