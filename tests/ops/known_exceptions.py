"""The node tests that do not pass, and those that need `onnx.reference`."""

import re
from typing import NamedTuple


class Excuse(NamedTuple):
    pattern: str
    reason: str
    # The model is refused with an error; otherwise it runs, and its outputs differ.
    refused: bool = False
    devices: tuple[str, ...] = ("emulator", "cpu", "cuda")

    def covers(self, name, device):
        return device in self.devices and bool(re.fullmatch(self.pattern, name))


EXCUSES = (
    Excuse("image_decoder_.*", "`ImageDecoder` needs an image library.", refused=True),
    Excuse("optional_.*", "Optional types are not supported.", refused=True),
    Excuse("scan_sum", "It uses the `Scan` of opset 8.", refused=True),
    Excuse("bernoulli.*", "The expected outputs are one draw of random numbers."),
    Excuse(
        "logsoftmax_small_log_probability_.*_expanded(_ver18)?",
        "The expanded graph takes `Log` of a sum that rounds to 1, so it gives 0 where the test "
        "expects a tiny number. `LogSoftmax` itself passes.",
    ),
    Excuse(
        "attention_4d_causal_fp16_expanded",
        "The test rounds each step of a float16 `Softmax` and Gerund only its result, so two "
        "elements are 0.12% off where 0.1% is allowed.",
    ),
    Excuse(
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "The test counts what a `ceil_mode` window overhangs as padding. Gerund does not, and "
        "gives what ONNX Runtime gives.",
    ),
)

_ON_REFERENCE = re.compile("adagrad|adam|momentum|nesterov|dequantize_?packed|melweight")


def find_excuse(name, device):
    return next((excuse for excuse in EXCUSES if excuse.covers(name, device)), None)


def needs_reference(name):
    return bool(_ON_REFERENCE.match(name))
