"""MiniLM with weights that ONNX Runtime has cut to a few bits. No kernel was tuned on these."""

from pathlib import Path

import onnx
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.models import model_path

SETTINGS = {
    "minilm-int4-block128": {"block_size": 128, "is_symmetric": False, "accuracy_level": 4},
    "minilm-int8-block32": {"bits": 8, "block_size": 32, "is_symmetric": True, "accuracy_level": 4},
    "minilm-int4-exact": {"block_size": 32, "is_symmetric": True},
    "minilm-int4-qdq": {"block_size": 64, "is_symmetric": True, "quant_format": QuantFormat.QDQ},
}


def quantize(name: str, path: Path) -> None:
    model = onnx.load(model_path("minilm"))
    if name.endswith("qdq"):
        model = onnx.version_converter.convert_version(model, 21)
    quantizer = MatMulNBitsQuantizer(model, **SETTINGS[name])
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
