"""Networks of depthwise convolutions, with the weights that timm trained."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quant_pre_process
from safetensors.torch import load_file
from torch.nn import functional

from benchmarks.models.inputs import sample_inputs

# Where the weights are, and the blocks of each stage after the first.
_NETWORKS = {
    "mobilenetv2": ("timm/mobilenetv2_100.ra_in1k", (2, 3, 4, 3, 3, 1)),
    "efficientnet-lite0": ("timm/efficientnet_lite0.ra_in1k", (2, 2, 3, 3, 4, 1)),
}
# Of each stage's first block.
_STRIDES = (2, 2, 2, 1, 2, 1)


class _MobileNet(torch.nn.Module):
    def __init__(self, repository: str, blocks: tuple[int, ...]) -> None:
        super().__init__()
        self._blocks = blocks
        self._weights = load_file(hf_hub_download(repository, "model.safetensors"))
        # While it is traced, a tensor's sizes are tensors too.
        self._shapes = {name: tuple(tensor.shape) for name, tensor in self._weights.items()}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.relu6(self._conv(x, "conv_stem", "bn1", 2))
        x = functional.relu6(self._conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1"))
        x = self._conv(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
        for stage, (blocks, stride) in enumerate(zip(self._blocks, _STRIDES, strict=True), 1):
            for block in range(blocks):
                at = f"blocks.{stage}.{block}"
                y = functional.relu6(self._conv(x, f"{at}.conv_pw", f"{at}.bn1"))
                y = self._conv(y, f"{at}.conv_dw", f"{at}.bn2", 1 if block else stride)
                y = self._conv(functional.relu6(y), f"{at}.conv_pwl", f"{at}.bn3")
                x = x + y if block else y
        x = functional.relu6(self._conv(x, "conv_head", "bn2"))
        features = functional.adaptive_avg_pool2d(x, 1).flatten(1)
        return functional.linear(features, *self._of("classifier", "weight", "bias"))

    def _conv(self, x: torch.Tensor, name: str, norm: str, stride: int = 1) -> torch.Tensor:
        """With its batch normalisation folded in."""
        (weights,) = self._of(name, "weight")
        scale, shift, mean, variance = self._of(
            norm, "weight", "bias", "running_mean", "running_var"
        )
        factor = scale / (variance + 1e-5).sqrt()
        filters, channels, side, _ = self._shapes[name + ".weight"]
        folded, bias = weights * factor[:, None, None, None], shift - mean * factor
        groups = filters if channels == 1 else 1
        return functional.conv2d(x, folded, bias, stride, side // 2, groups=groups)

    def _of(self, layer: str, *names: str) -> list[torch.Tensor]:
        return [self._weights[f"{layer}.{name}"] for name in names]


def build(name: str, path: Path) -> None:
    torch.onnx.export(
        _MobileNet(*_NETWORKS[name]).eval(),
        (torch.from_numpy(sample_inputs(name)["pixel_values"]),),
        str(path),
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    # The quantiser only takes weights that are initialisers, and needs the shapes.
    quant_pre_process(path, path, skip_symbolic_shape=True)
