"""One throw-away run, so that the first request pays for no first use."""

from contextlib import suppress

import numpy as np

from gerund.errors import GerundError
from gerund.format.model import CompiledModel
from gerund.runtime.model import LoadedModel

# For sizes other than a batch's. Unlike 1, it makes the plan that most requests can use.
_LENGTH = 7


def warm_up(model: LoadedModel, compiled: CompiledModel) -> None:
    # A run would change a variable, and made-up inputs might never end a loop.
    if any(node.op_type == "Assign" or node.subgraphs for node in compiled.graph.nodes()):
        return
    shapes = compiled.shapes[0] if compiled.shapes else {}
    batches = {spec.shape[0] for spec in model.inputs if spec.shape}
    # A model may well refuse ones, or these sizes.
    with suppress(GerundError, MemoryError):
        inputs = {}
        for spec in model.inputs:
            if not spec.optional:
                sizes = [
                    size if isinstance(size, int) else 1 if size in batches else _LENGTH
                    for size in spec.shape or ()
                ]
                inputs[spec.name] = np.ones(shapes.get(spec.name, sizes), spec.dtype)
        model.run(inputs)
