"""Exports Hugging Face models with `torch.onnx.export` and dynamic axes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.models.inputs import PAST_NAMES, sample_inputs

TOKENS = {0: "batch", 1: "sequence"}


class _Call(torch.nn.Module):
    """Gives a model positional inputs and plain tensors as outputs."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def _with_past(model: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
    return result.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def export(name: str, path: Path) -> None:
    inputs = sample_inputs(name, batch=2, length=5, past=3)
    axes: dict[str, dict[int, str]] = {key: {0: "batch"} for key in inputs}
    outputs = ["logits"]
    if name.startswith("resnet"):
        repository = name.replace("resnet", "microsoft/resnet-")
        model = transformers.ResNetForImageClassification.from_pretrained(repository)
        module = _Call(model, lambda m, pixels: m(pixels).logits)
    elif name == "dinov2-small":
        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        module, outputs = _Call(model, lambda m, x: m(x).last_hidden_state), ["hidden"]
    elif name == "whisper-tiny-encoder":
        model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
        module, outputs = _Call(model, lambda m, x: m(x).last_hidden_state), ["hidden"]
    elif name == "t5-encoder":
        model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
        module = _Call(model, lambda m, x, mask: m(x, attention_mask=mask).last_hidden_state)
        outputs, axes = ["hidden"], dict.fromkeys([*inputs, "hidden"], TOKENS)
    else:
        model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
        module = _Call(model, lambda m, x, mask: m(x, attention_mask=mask, use_cache=False).logits)
        axes = dict.fromkeys([*inputs, "logits"], TOKENS)
    if name == "distilgpt2-past":
        module = _Call(model, _with_past)
        outputs += PAST_NAMES
        axes |= {key: {0: "batch", 2: "past"} for key in PAST_NAMES.values()}
        axes |= {key: {0: "batch", 2: "total"} for key in PAST_NAMES}
        axes["attention_mask"] = {0: "batch", 1: "total"}
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, inputs.values())),
        str(path),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes={key: {0: "batch"} for key in outputs} | axes,
        opset_version=17,
        dynamo=False,
    )


def export_lstm(name: str, path: Path) -> None:
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
    torch.onnx.export(
        _Call(lstm, lambda m, x: m(x)[0]).eval(),
        (torch.from_numpy(sample_inputs(name, length=5)["features"]),),
        str(path),
        input_names=["features"],
        output_names=["hidden"],
        dynamic_axes={"features": TOKENS, "hidden": TOKENS},
        opset_version=17,
        dynamo=False,
    )
