"""The real models that benchmarks and `make test-models` use, and inputs for them."""

from benchmarks.models.catalogue import MODELS, model_path
from benchmarks.models.inputs import sample_inputs

__all__ = ["MODELS", "model_path", "sample_inputs"]
