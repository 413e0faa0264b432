"""What lowering asks of a driver."""

from typing import Protocol

from gerund.graph import Node


class Target(Protocol):
    @property
    def channels_last(self) -> bool:
        """Whether convolutions and their neighbours keep channels innermost."""

    def supports(self, node: Node) -> bool:
        """Whether the node, fused or not, runs well here. Compiles nothing.

        A fusion that the target turns down is not made.
        """
