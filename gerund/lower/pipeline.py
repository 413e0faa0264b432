"""The steps of lowering, in order."""

from gerund.graph import Graph
from gerund.lower.block_weights import keep_weights_narrow
from gerund.lower.caches import derive_cache_shapes
from gerund.lower.constants import derive_constants
from gerund.lower.fuse.attention import fuse_attention
from gerund.lower.fuse.convolution import fuse_convolutions
from gerund.lower.fuse.elementwise import fuse_elementwise
from gerund.lower.fuse.few_bits import fuse_few_bit_products
from gerund.lower.fuse.grouped_attention import form_grouped_attention
from gerund.lower.fuse.integer_layers import fuse_integer_layers
from gerund.lower.fuse.normalization import fuse_normalizations
from gerund.lower.fuse.products import fuse_products
from gerund.lower.fusion import Fuser
from gerund.lower.layout import lay_out
from gerund.lower.masks import mark_masks
from gerund.lower.sequences import keep_sequences_apart
from gerund.lower.target import Target
from gerund.ops.quantization import dequantizes_weights


def lower(graph: Graph, target: Target, *, fuse: bool) -> Graph:
    """A copy of a typed graph in the forms that the target runs. Subgraphs are not lowered.

    Without `fuse` no nodes are merged, but each still gets the form that drivers know it by.
    """
    graph = graph.copy()
    mark_masks(graph)
    if fuse:
        keep_weights_narrow(graph, target)
        derive_constants(graph, leave=dequantizes_weights)
        fuse_integer_layers(graph, target)
        derive_cache_shapes(graph)
    fuser = Fuser(graph, target, merging=fuse)
    fuse_convolutions(fuser)
    fuse_attention(fuser)
    form_grouped_attention(fuser)
    fuse_few_bit_products(fuser)
    fuse_products(fuser)
    keep_sequences_apart(graph)
    fuse_normalizations(fuser)
    fuse_elementwise(fuser)
    lay_out(graph, target)
    return graph
