"""A small network, as ONNX Runtime's quantiser writes it, served and looked into."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.debug.networks import read_step
from tests.lower.lowering import model_of, normal, reference

NETWORK = """
    stem = Conv<pads=[1,1,1,1]>(image, w_stem, bias)
    a = Relu(stem)
    spread = Conv<group=16, pads=[1,1,1,1]>(a, w_spread, bias)
    b = Clip(spread, zero, six)
    mixed = Conv(b, w_mixed, bias)
    total = Add(mixed, a)
    gate = Sigmoid(total)
    gated = Mul(total, gate)
    peaks = MaxPool<kernel_shape=[2,2], strides=[2,2]>(gated)
    means = GlobalAveragePool(peaks)
    flat = Flatten(means)
    y = Gemm<transB=1>(flat, w_last, bias)
"""
IMAGE = {"image": normal(2, 3, 10, 12)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.waiting = [IMAGE]

    def get_next(self):
        return self.waiting.pop() if self.waiting else None


def quantized(folder, form, **options):
    constants = {"zero": 0.0, "six": 6.0, "bias": normal(16)}
    shapes = {"stem": (16, 3, 3, 3), "spread": (16, 1, 3, 3), "mixed": (16, 16, 1, 1)}
    constants |= {f"w_{name}": normal(*shape) / 3 for name, shape in shapes.items()}
    model = model_of(NETWORK, IMAGE, constants | {"w_last": normal(16, 16)})
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, (2, 16)))
    onnx.save(model, folder / "float.onnx")
    paths, form = (folder / "float.onnx", folder / "bytes.onnx"), quantization.QuantFormat[form]
    quantization.quantize_static(*paths, Samples(), form, **options)
    return onnx.load(paths[1])


@pytest.mark.parametrize(("form", "per_channel"), [("QDQ", False), ("QOperator", True)])
def test_every_tensor_can_be_dumped(form, per_channel, client, serve, tmp_path):
    # ONNX Runtime's own integer kernels may saturate on weights of more than seven bits.
    options = {"per_channel": per_channel, "reduce_range": form == "QOperator"}
    model = quantized(tmp_path, form, activation_type=quantization.QuantType.QUInt8, **options)
    name = serve(f"{form}-{per_channel}", model)
    plain = client.infer(name, IMAGE)["y"]
    with client.subscribe(name, tensors=["*"], data="tensor") as stream:
        np.testing.assert_array_equal(client.infer(name, IMAGE)["y"], plain)
        dumped = {record.tensor_name: record.array for record in read_step(stream)}

    weights = {tensor.name for tensor in model.graph.initializer}
    names = [node.output[0] for node in model.graph.node if node.input[0] not in weights]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for tensor, wanted in zip(names, reference(model, IMAGE), strict=True):
        found = dumped[tensor]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), tensor
        # A result that is nearly a tie may round the other way, by one of 255 steps.
        errors, span = np.abs(np.float64(found) - wanted), np.abs(np.float64(wanted)).max()
        assert errors.max() <= span / 100 and np.mean(errors > span * 1e-5) < 0.01, tensor

    kernels = [node["kernel"] or "" for node in client.inspect(name)["runtime"]["kernels"]]
    assert sum(kernel.startswith("integer") for kernel in kernels) >= 5
