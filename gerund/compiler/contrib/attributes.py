"""The attributes that the expansions were written for.

ONNX Runtime adds attributes to its operators without a new opset. One that is not listed here may
change the result, so it is refused.
"""

from types import MappingProxyType

_WINDOW = "auto_pad kernel_shape pads strides"
_HEADS = "mask_filter_value num_heads scale unidirectional"
_ROTARY = "interleaved is_packed_batching num_heads rotary_embedding_dim scale"
_PRODUCT = "alpha transA transB"

_NAMES = {
    "Affine": "alpha beta",
    "Attention": f"{_HEADS} do_rotary past_present_share_buffer qkv_hidden_sizes "
    "rotary_embedding_dim",
    "CausalConvWithState": "activation channels_last dilation input_channel_offset input_channels "
    "ndim state_channels_last state_length state_update_capacity state_window",
    "Crop": "border scale",
    "DequantizeLinear": "axis",
    "DynamicQuantizeLSTM": "activation_alpha activation_beta activations clip direction "
    "hidden_size input_forget",
    "EmbedLayerNormalization": "epsilon mask_index_type",
    "FusedConv": f"{_WINDOW} activation activation_params dilations group",
    "FusedGemm": f"{_PRODUCT} activation activation_alpha activation_beta activation_gamma beta",
    "FusedMatMul": f"{_PRODUCT} transBatchA transBatchB",
    "GatedRMSNorm": "activation epsilon",
    "GridSample": "align_corners mode padding_mode",
    "ImageScaler": "bias scale",
    "LinearAttention": "chunk_size kv_num_heads q_num_heads scale state_window update_rule",
    "MRotaryEmbedding": f"{_ROTARY} mrope_layout mrope_section",
    "MatMulBnb4": "K N block_size quant_type training_mode transB",
    "MultiHeadAttention": _HEADS,
    "NhwcMaxPool": f"{_WINDOW} ceil_mode dilations",
    "ParametricSoftplus": "alpha beta",
    "QAttention": f"{_HEADS} do_rotary past_present_share_buffer",
    "QEmbedLayerNormalization": "epsilon",
    "QGemm": _PRODUCT,
    "QLinearAveragePool": f"{_WINDOW} ceil_mode channels_last count_include_pad",
    "QLinearConcat": "axis",
    "QLinearConv": f"{_WINDOW} channels_last dilations group",
    "QLinearGlobalAveragePool": "channels_last",
    "QLinearLeakyRelu": "alpha",
    "QLinearSoftmax": "axis opset",
    "QuantizeLinear": "axis",
    "QuickGelu": "alpha",
    "RotaryEmbedding": _ROTARY,
    "Scale": "scale",
    "ScaledSiLU": "alpha",
    "ScaledTanh": "alpha beta",
    "SimplifiedLayerNormalization": "axis epsilon stash_type",
    "SkipLayerNormalization": "epsilon",
    "SkipSimplifiedLayerNormalization": "epsilon",
    "TransposeMatMul": _PRODUCT,
    "Trilu": "upper",
}
KNOWN_ATTRIBUTES = MappingProxyType({op: frozenset(text.split()) for op, text in _NAMES.items()})
