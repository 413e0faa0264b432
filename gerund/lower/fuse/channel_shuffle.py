"""Recognises a shuffle of channels, whose reshapes would otherwise force a row-major layout."""

from dataclasses import dataclass

from gerund.lower.fusion import Fuser


@dataclass(frozen=True, slots=True)
class ChannelShuffle:
    """The form of a node that deals out the channels of input 0 from each group in turn."""

    groups: int


def fuse_channel_shuffles(fuser: Fuser) -> None:
    for swap in fuser.candidates("Transpose"):
        split = fuser.producer(swap.input(0), "Reshape")
        merge = fuser.sole_consumer(swap.output, "Reshape")
        if split is None or merge is None:
            continue
        # The kernel needs channels innermost, but what the planner computes is always row-major.
        if fuser.is_planned(split.input(0)):
            continue
        image, grouped = split.input(0).shape, split.output.shape
        if image is None or grouped is None or len(image) < 3 or merge.output.shape != image:
            continue
        keeps_pixels = grouped[:1] + grouped[3:] == image[:1] + image[2:]
        swaps_groups = list(swap.attrs.get("perm", ())) == [0, 2, 1, *range(3, len(grouped))]
        if keeps_pixels and swaps_groups and isinstance(groups := grouped[1], int):
            form = ChannelShuffle(groups)
            fuser.fuse([split, swap, merge], swap, [split.input(0)], [merge.output], form)
