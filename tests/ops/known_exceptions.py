"""The node tests that do not pass, and those that need `onnx.reference`."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tests.ops import differing_cases


class Excuse(NamedTuple):
    pattern: str
    reason: str
    # Takes the case and the device, and asserts what the model gives. Without it, it is refused.
    instead: Callable | None = None
    devices: tuple[str, ...] = ("emulator", "cpu", "cuda")

    def covers(self, name, device):
        return device in self.devices and bool(re.fullmatch(self.pattern, name))


EXCUSES = (
    Excuse("image_decoder_.*", "`ImageDecoder` needs an image library."),
    Excuse(
        "bernoulli.*",
        "The expected outputs are one draw of random numbers. The share of ones "
        "in 20,000 draws is within 4.5 standard errors of each probability.",
        differing_cases.draws_with_the_given_probabilities,
    ),
    Excuse(
        "logsoftmax_small_log_probability_.*_expanded(_ver18)?",
        "The expanded graph takes `Log` of a sum that rounds to 1, so it gives 0 where the test "
        "expects a tiny number. It is off by less than half the type's epsilon. "
        "`LogSoftmax` itself passes.",
        differing_cases.loses_only_what_adding_one_rounds_away,
    ),
    Excuse(
        "attention_4d_causal_fp16_expanded",
        "The test rounds each step of a float16 `Softmax` and Gerund only its result, so two "
        "elements are 0.12% off where 0.1% is allowed. All are within two units in the last "
        "place.",
        differing_cases.is_within_two_units_in_the_last_place,
    ),
    Excuse(
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "The test counts what a `ceil_mode` window overhangs as padding. Gerund does not, and "
        "gives what ONNX Runtime gives.",
        differing_cases.matches_onnxruntime,
    ),
)

_ON_REFERENCE = re.compile("adagrad|adam|momentum|nesterov|dequantize_?packed|melweight")


def find_excuse(name, device):
    return next((excuse for excuse in EXCUSES if excuse.covers(name, device)), None)


def needs_reference(name):
    return bool(_ON_REFERENCE.match(name))
