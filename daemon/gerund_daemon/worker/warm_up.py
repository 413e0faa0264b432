"""One throw-away run, so that the first request pays for no first use."""

from contextlib import suppress

import numpy as np

from gerund.errors import GerundError
from gerund.format.model import CompiledModel
from gerund.runtime.model import LoadedModel


def warm_up(model: LoadedModel, compiled: CompiledModel) -> None:
    # A run would change a variable, and made-up inputs might never end a loop.
    if any(node.op_type == "Assign" or node.subgraphs for node in compiled.graph.nodes()):
        return
    shapes = compiled.shapes[0] if compiled.shapes else {}
    # A model may well refuse ones, or a size of 1.
    with suppress(GerundError, MemoryError):
        inputs = {}
        for spec in model.inputs:
            if not spec.optional:
                smallest = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
                inputs[spec.name] = np.ones(shapes.get(spec.name, smallest), spec.dtype)
        model.run(inputs)
