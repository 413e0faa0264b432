"""Fetch and export the named models, or all of them."""

import sys

from benchmarks.models import MODELS, model_path

for name in sys.argv[1:] or MODELS:
    print(f"{name}: ", end="", flush=True)
    print(model_path(name))
