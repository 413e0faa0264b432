"""Exports ten architectures, tiny and with random weights, at each of optimum's CPU levels.

It runs in optimum's own environment, and writes `FOLDER/ARCHITECTURE/LEVEL/`.
"""

import sys
import tempfile
from pathlib import Path

LEVELS = ("plain", "O1", "O2", "O3")
VOCABULARY, HEADS, HEAD_SIZE = 99, 4, 8

_SIZES = {"hidden_size": HEADS * HEAD_SIZE, "num_attention_heads": HEADS, "num_hidden_layers": 2}
_TEXT = _SIZES | {"vocab_size": VOCABULARY, "max_position_embeddings": 64}
_BERT = _TEXT | {"intermediate_size": 48}
_TWO_STACKS = _SIZES | {
    "vocab_size": VOCABULARY,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": HEADS,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "decoder_start_token_id": 2,
    "eos_token_id": 2,
    "bos_token_id": 1,
    "pad_token_id": 0,
}
# The task and the settings of each.
ARCHITECTURES = {
    "bert": ("feature-extraction", _BERT),
    "distilbert": ("text-classification", _TEXT | {"hidden_dim": 48}),
    "roberta": ("fill-mask", _BERT),
    "deberta-v2": (
        "token-classification",
        _BERT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "vit": (
        "image-classification",
        _SIZES | {"intermediate_size": 48, "image_size": 32, "patch_size": 8},
    ),
    "gpt2": ("text-generation-with-past", _TEXT),
    "llama": ("text-generation-with-past", _BERT | {"num_key_value_heads": 2}),
    "t5": (
        "text2text-generation-with-past",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": HEAD_SIZE, "d_ff": 48}
        | {"num_heads": HEADS, "num_layers": 2, "decoder_start_token_id": 0},
    ),
    "bart": ("text2text-generation-with-past", _TWO_STACKS | {"max_position_embeddings": 64}),
    "whisper": (
        "automatic-speech-recognition-with-past",
        _TWO_STACKS | {"max_target_positions": 64, "begin_suppress_tokens": None},
    ),
}


def export(architecture: str, folder: Path) -> None:
    import torch
    import transformers
    from optimum.exporters.onnx import main_export
    from optimum.exporters.tasks import TasksManager

    task, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = TasksManager.get_model_class_for_task(task, model_type=architecture).from_config(config)
    # Fresh biases are all 0 and attention is nearly uniform, which would hide mistakes in both.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 8
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        for level in LEVELS:
            optimize = None if level == "plain" else level
            main_export(saved, folder / level, task, optimize=optimize, do_validation=False)


if __name__ == "__main__":
    for architecture in sys.argv[2:] or ARCHITECTURES:
        export(architecture, Path(sys.argv[1], architecture))
