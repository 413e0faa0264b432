"""Tiny models in folders of the forms that onnxruntime-genai and sentence-transformers write."""

import json
import string

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from tests.generation.support import tiny_decoder
from tests.runtime.decoders import WORDS

SPECIAL = ["<unk>", "<s>", "</s>"]
# A token for each character. The two bytes spell "é", and the last word overflows.
VOCABULARY = [
    *SPECIAL,
    *string.ascii_lowercase,
    *" \n<>/|:.,?0123456",
    "<0xC3>",
    "<0xA9>",
    "@",
    "!",
]
assert len(VOCABULARY) == WORDS
START, END = 1, 2
CONTEXT, MAX_TOKENS, FEATURES = 200, 24, 8
TEMPLATE = """\
{% for message in messages %}
{{ bos_token }}{{ message.role }}:{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}
"""

_ENCODER = """
    <ir_version: 10, opset_import: ["" : 18]>
    encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask)
        => (float[batch, length, 8] last_hidden_state)
        <int64[1] one = {1}, float zero = {0}, float lowest = {-1e30}>
    {
        ["look_up"] x = Gather(embeddings, input_ids)
        keys = Transpose<perm = [0, 2, 1]>(x)
        ["score"] scores = MatMul(x, keys)
        row = Unsqueeze(attention_mask, one)
        visible = Cast<to = 9>(row)
        mask = Where(visible, zero, lowest)
        masked = Add(scores, mask)
        ["weigh"] weights = Softmax(masked)
        mixed = MatMul(weights, x)
        ["residual"] last_hidden_state = Add(mixed, x)
    }
"""


def ids_of(text):
    return [VOCABULARY.index(character) for character in text]


def tokenizer_json(*, framed=False):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    frame = {"type": "BertProcessing", "cls": ["<s>", START], "sep": ["</s>", END]}
    # As published files often do, it asks for a length of its own, which must not count.
    cut = {"max_length": 5, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    return {
        "version": "1.0",
        "truncation": cut,
        "padding": None,
        "added_tokens": [
            {"id": i, "content": token, "special": True, **flags} for i, token in enumerate(SPECIAL)
        ],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": frame if framed else None,
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(VOCABULARY)},
            "merges": [],
            "unk_token": "<unk>",
        },
    }


def tiny_encoder():
    model = onnx.parser.parse_model(_ENCODER)
    table = np.random.default_rng(1).normal(0, 0.5, (WORDS, FEATURES)).astype(np.float32)
    table[-1] *= 1e20
    model.graph.initializer.append(numpy_helper.from_array(table, "embeddings"))
    return model


def write(folder, files):
    """Each file is a model, text, or else data for JSON."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def chat_files(template=TEMPLATE):
    return {
        "model.onnx": tiny_decoder("grouped"),
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>"},
        "chat_template.jinja": template,
        "genai_config.json": {"model": {"context_length": CONTEXT, "eos_token_id": END}},
    }


def sentence_files():
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    return {
        "onnx/model.onnx": tiny_encoder(),
        "tokenizer.json": tokenizer_json(framed=True),
        "tokenizer_config.json": {"model_max_length": 512},
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for kind, path in steps.items()
        ],
        "1_Pooling/config.json": {
            "pooling_mode_cls_token": False,
            "pooling_mode_mean_tokens": True,
        },
        "sentence_bert_config.json": {"max_seq_length": MAX_TOKENS, "do_lower_case": True},
    }
