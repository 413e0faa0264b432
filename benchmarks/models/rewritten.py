"""Models that have been through ONNX Runtime's optimiser or quantiser."""

from pathlib import Path

from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.models import model_path, sample_inputs

_CALIBRATION_IMAGES = 8


def optimize(name: str, path: Path) -> None:
    model = optimize_model(str(model_path("minilm")), "bert", num_heads=12, hidden_size=384)
    if name.endswith("fp16"):
        model.convert_float_to_float16()
    model.save_model_to_file(str(path))


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, name: str) -> None:
        self._inputs = (sample_inputs(name, seed=1 + seed) for seed in range(_CALIBRATION_IMAGES))

    def get_next(self) -> dict | None:
        return next(self._inputs, None)


def quantize(name: str, path: Path) -> None:
    source, form = name.rsplit("-", 1)
    formats = quantization.QuantFormat
    quantization.quantize_static(
        model_path(source),
        path,
        _Samples(source),
        quant_format=formats.QDQ if form == "qdq" else formats.QOperator,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
