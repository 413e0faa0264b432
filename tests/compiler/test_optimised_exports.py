"""Tiny models of the forms that ONNX Runtime's optimiser and optimum write."""

import numpy as np
import onnx
import pytest

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.lower.cut.rows import check_rows_independent
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug.watchlist import dump_run
from gerund.runtime.model import LoadedModel
from gerund.wire.selection import Selection
from tests.debug.networks import every_value
from tests.models.peer import Decoding, Peer, assert_close
from tests.runtime.support import floats


def with_random(text, **shapes):
    opsets = '["" : 17, "com.microsoft" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: {opsets}>{text}")
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(floats(*shape), name))
    return model


ENCODER = with_random(
    """g (int32[batch,length] ids, int32[batch,length] mask) => (float[batch,length,8] y) {
      [embed] x, lengths =
        com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, shift, mask)
      [attend] mixed = com.microsoft.Attention<num_heads=2>(x, qkv, bias, lengths)
      [norm] normed, "", "", total = com.microsoft.SkipLayerNormalization(mixed, x, gain, shift)
      [gelu] active = com.microsoft.BiasGelu(normed, shift)
      [last] y = Add(active, total)
    }""",
    words=(9, 8),
    places=(5, 8),
    gain=(8,),
    shift=(8,),
    qkv=(8, 24),
    bias=(24,),
)
TEXTS = {
    "ids": np.array([[1, 8, 3], [4, 2, 0]], np.int32),
    "mask": np.array([[1, 1, 1], [1, 1, 0]], np.int32),
}


@pytest.fixture
def encoder(device):
    with LoadedModel(compile_model(ENCODER), LoadOptions(device)) as model:
        yield model


def dumped(model, **selection):
    return dump_run(model, TEXTS, Selection(data="tensor", **selection))


def test_dumps_keep_the_files_names_and_types(encoder):
    wanted = every_value(ENCODER, TEXTS)
    found = {record.tensor_name: record.array for record in dumped(encoder, tensors=list(wanted))}
    assert_close(found, wanted, 1e-5)
    for node in ENCODER.graph.node[:4]:
        for selection in ({"ops": [node.name]}, {"types": [node.op_type]}):
            (record,) = dumped(encoder, **selection)
            named = record.op_name, record.op_type, record.tensor_name
            assert named == (node.name, node.op_type, node.output[0])


def test_attention_weights_can_be_dumped(encoder):
    (record,) = dumped(encoder, tensors=["attend/weights"])
    assert record.array.shape == (2, 2, 3, 3)
    np.testing.assert_allclose(record.array.sum(3), 1, rtol=1e-6)
    assert record.array[0, ..., 2].all()
    assert not record.array[1, ..., 2].any()


def test_an_unknown_token_is_blamed_on_the_embedding(encoder):
    with pytest.raises(GerundError, match=r"'embed/Gather'.*index 9 is outside"):
        encoder.run(TEXTS | {"ids": TEXTS["ids"] + 1})


def test_an_optimised_encoder_can_be_batched():
    check_rows_independent(compile_model(ENCODER).graph)


def branch(own, encoders, kept):
    """Attends to its own keys and to the encoder's. Both branches use the same names."""
    return f"""branch () => (float[b,n,4] out, float[b,1,t,4] own, float[?,1,?,4] kept) {{
        x = Gather(words, input_ids)
        new = Unsqueeze(x, one)
        own = {own}
        encoders = {encoders}
        kept = {kept}
        keys = Concat<axis=2>(own, encoders)
        out = com.microsoft.MultiHeadAttention<num_heads=1>(x, keys, keys)
    }}"""


PAST = "past_key_values.0"
LATER = branch(
    f'Concat<axis=2>("{PAST}.decoder", new)',
    f'Identity("{PAST}.encoder")',
    "Constant<value = float[0,1,1,4] {}>()",
)
FIRST = branch("Identity(new)", "Unsqueeze(encoded, one)", "Identity(encoders)")
MERGED_DECODER = with_random(
    f"""g (int64[batch,length] input_ids, float[batch,source,4] encoded,
           float[batch,1,past,4] "{PAST}.decoder", float[batch,1,source,4] "{PAST}.encoder",
           bool[1] use_cache_branch)
        => (float[batch,length,4] logits, float[batch,1,total,4] "present.0.decoder",
            float[?,1,?,4] "present.0.encoder") <int64[1] one = {{1}}> {{
      logits, "present.0.decoder", "present.0.encoder" =
        If(use_cache_branch) <then_branch = {LATER}, else_branch = {FIRST}>
    }}""",
    words=(4, 4),
)


def test_a_merged_decoder_starts_from_an_empty_past(device):
    peer, prompt = Peer(MERGED_DECODER.SerializeToString()), np.array([[1, 3], [0, 2]])
    with LoadedModel(compile_model(MERGED_DECODER), LoadOptions(device)) as model:
        for request, wanted in Decoding(peer, prompt, 4, encoded=floats(2, 5, 4)).steps(3):
            result = model.run(request)
            assert not result.tripped
            assert_close(result.outputs, wanted, 1e-5)
