"""Shared steps that reuse the slots of the step before."""

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.runtime.decoding import Decoder
from gerund.runtime.model import LoadedModel
from gerund.runtime.signature import InputCheck
from tests.runtime.decoders import CONTEXT, WORDS, decoder, first_inputs, words
from tests.runtime.support import run_onnxruntime


@pytest.mark.parametrize("form", ["grouped", "concat"])
def test_steps_are_checked_once_and_survive_other_requests_and_faults(form, monkeypatch):
    model, text, checks, bind = decoder(form), words(8), [], InputCheck.bind
    monkeypatch.setattr(InputCheck, "bind", lambda *given: checks.append(1) or bind(*given))
    with LoadedModel(compile_model(model)) as loaded:
        steps = Decoder(loaded, CONTEXT)
        cache = steps.new_cache()
        checks.clear()
        logits = [steps.step([(cache, [token])]).logits[0] for token in text[:4]]
        assert len(checks) == 1
        for token in text[4:]:
            with pytest.raises(GerundError, match=f"index {WORDS} is outside"):
                steps.step([(cache, [WORDS])])
            loaded.run(first_inputs(model, text[:3]))
            logits += steps.step([(cache, [token])]).logits
    wanted = run_onnxruntime(model, first_inputs(model, text))["logits"][0]
    np.testing.assert_allclose(np.concatenate(logits), wanted, rtol=1e-4, atol=1e-4)
