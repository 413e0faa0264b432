"""A compiled model: what a `.gem` file holds."""

from dataclasses import dataclass, field

from gerund.format.text import TextSettings
from gerund.graph import Graph


@dataclass(slots=True)
class CompiledModel:
    # After the passes, with every value's type inferred.
    graph: Graph
    # As imported, sharing the weights; dumps speak of its nodes and values.
    source: Graph
    # 0 asks for no passes and no fusion.
    optimisation: int = 1
    # Sets of input shapes to plan at load.
    shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    # Identifies the content of the file that this was read from; empty if there was none.
    checksum: str = ""
    # If loading has turned inputs with defaults into constants: the model that still has them.
    original: "CompiledModel | None" = None
    # For a model from a folder with a tokenizer.
    text: TextSettings | None = None
