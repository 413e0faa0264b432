"""Tiny transformers through each of ONNX Runtime's quantisers, and then through its optimiser."""

from functools import partial
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from benchmarks.models import model_path
from tests.distances import relative_l2
from tests.models.peer import Peer
from tests.models.test_transformer_sweep import offered

pytestmark = pytest.mark.models

# ONNX Runtime's AVX2 kernels saturate on signed weights that use all 8 bits.
OPTIONS = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}


def dynamic(source, target, inputs):
    quantization.quantize_dynamic(source, target, per_channel=True, **OPTIONS)


def static(form, source, target, inputs):
    class Samples(quantization.CalibrationDataReader):
        get_next = partial(next, iter([inputs]), None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, target, Samples(), form, activation_type=unsigned, **OPTIONS
    )


def four_bits(source, target, inputs):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        str(source), block_size=16, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def normal_floats(source, target, inputs):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=16)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


QUANTIZERS = {
    "dynamic": dynamic,
    "operators": partial(static, quantization.QuantFormat.QOperator),
    "qdq": partial(static, quantization.QuantFormat.QDQ),
    "four bits": four_bits,
    "normal floats": normal_floats,
}


def save_optimised(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def distance(found, wanted):
    """That of the middle row, since a tie that is rounded the other way spoils its own row."""
    (found,), (wanted,) = found.values(), wanted.values()
    return np.median([relative_l2(*rows) for rows in zip(found, wanted, strict=True)])


@pytest.mark.parametrize(
    ("export", "quantizer"),
    # ONNX Runtime's quantiser fails on the one that is left out.
    sorted({*product(("bert/O2", "vit/plain"), QUANTIZERS)} - {("bert/O2", "operators")}),
)
def test_a_quantised_export_agrees_as_onnxruntime_does(served, tmp_path, export, quantizer):
    source = model_path("tiny-transformers") / export / "model.onnx"
    paths = tmp_path / "quantised.onnx", tmp_path / "optimised.onnx"
    inputs = Peer(source).taken(offered(3, 11))
    QUANTIZERS[quantizer](source, paths[0], inputs)
    save_optimised(*paths)
    answers = [Peer(path, optimised=False)(inputs) for path in paths]
    for path in paths:
        with served(path) as infer:
            found = infer(inputs)
        assert min(distance(found, wanted) for wanted in answers) < max(1e-4, distance(*answers))
